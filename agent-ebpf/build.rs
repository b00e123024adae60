fn main() {
    println!(r#"cargo::rustc-check-cfg=cfg(bpf_target_arch, values("x86_64", "aarch64"))"#);
}
