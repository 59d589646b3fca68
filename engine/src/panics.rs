//! Panics that stand for bad input, as those of other crates' decoders do.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};

thread_local! {
    static IS_EXPECTED: Cell<bool> = const { Cell::new(false) };
}

/// What `decode` gives, or `None` if it panics.
pub fn expecting_panics<T>(decode: impl FnOnce() -> T) -> Option<T> {
    let was_expected = IS_EXPECTED.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(decode));
    IS_EXPECTED.set(was_expected);
    outcome.ok()
}

/// Keeps the present panic hook from reporting a decoder that gives up on a damaged file. The job's error says that.
pub fn hide_expected_panics() {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        if !IS_EXPECTED.get() {
            report(panic);
        }
    }));
}
