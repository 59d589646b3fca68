//! millrun
fn main() {}
