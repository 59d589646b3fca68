//! Links the command at a fixed address on Linux. Relocating its 100,000 pointers, most of them in the table of time
//! zones, would take a third of a small job's time. Libraries, the heap and the stack are still placed at random.
//!
//! With the feature `kafka` or `s3`, C libraries parse what comes over the network, and no job is that small. Such a
//! build is placed at random as a whole.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let has = |variable: &str, value: &str| std::env::var(variable).is_ok_and(|found| found.contains(value));
    let has_clients = has("CARGO_FEATURE_KAFKA", "1") || has("CARGO_FEATURE_S3", "1");
    if has("TARGET", "-linux-gnu") && !has_clients && !has("CARGO_CFG_TARGET_FEATURE", "crt-static") {
        println!("cargo::rustc-link-arg-bins=-no-pie");
    }
}
