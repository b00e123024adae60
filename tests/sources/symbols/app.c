// Spends its time in one loop, which is inlined into two functions.

static inline __attribute__((always_inline)) void count(int turns) {
    for (volatile int i = 0; i < turns; i++) {} // the hot line
}

static __attribute__((noinline)) void hidden(void) { count(150000000); }

__attribute__((noinline)) void exported(void) { count(100000000); }

int main(void) {
    hidden();
    exported();
    return 0;
}

#ifdef BARE
void _start(void) { __asm__ volatile("int $0x80" : : "a"(1), "b"(main())); }
#endif
