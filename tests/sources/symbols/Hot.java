/** Spends its time in one method, says so, and waits for a line. */
public final class Hot {
    private Hot() {}

    static long work(long x) {
        for (int i = 0; i < 100_000; i++) {
            x = (x * x + 7) % 1_000_003;
        }
        return x;
    }

    public static void main(String[] arguments) throws java.io.IOException {
        long x = 1;
        for (int i = 0; i < 1500; i++) {
            x = work(x);
        }
        System.out.println(x + "\nwaiting");
        System.in.read();
    }
}
