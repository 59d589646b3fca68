//! What a build without the feature `kafka` says to a `kafka://` address.

use crate::common::Scratch;

#[test]
fn a_kafka_address_is_refused_with_the_way_to_get_support() {
    let scratch = Scratch::new(&[("a.csv", "a\n1\n")]);
    scratch.refuses("millrun map kafka://127.0.0.1:1/in", 2, &["--features kafka"]);
    scratch.refuses("millrun map a.csv -o kafka://127.0.0.1:1/out", 2, &["--features kafka"]);
    assert_eq!(scratch.list("."), ["a.csv"]);
}
