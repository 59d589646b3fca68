//! Feeds a parser damaged copies of sound inputs, and fails on a panic, a hang or a huge allocation.

use std::alloc::{GlobalAlloc, Layout, System};
use std::collections::BTreeMap;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use fastrand::Rng;

/// `SECONDS` for each test to run, with new seeds; or `SECONDS@SEED`, to start at that one.
const VARIABLE: &str = "MILLRUN_FUZZ";
const HANG: Duration = Duration::from_secs(30);
const HUGE_BYTES: usize = 256 << 20;

/// Pieces at the edges of grammars and of number types, with `~` between them.
const PIECES: &[u8] = b"\"~\"\"~,~;~\t~\n~\r~\r\n~ ~\\~'~{~}~[~]~(~)~:~-~+~.~e~\0~\xff~\xc3~\xef\xbb\xbf~\xc3\xa9~\xcc\x81~\
    \xe2\x80\x83~\xf0\x9f\x98\x80~\\u00e9~\\ud800~null~true~NaN~0~00~1~-1~24~60~255~9999~32767~2147483648~4294967295~\
    9223372036854775807~-9223372036854775808~18446744073709551615~99999999999999999999999999999999999999~1e308~1e-32768~\
    \xff\xff\xff\xff~\xff\xff\xff\x7f~\0\0\0\x80~\xfe\xff\xff\xff\x07~\xfe\xff\xff\xff\x0f~\xff\xff\xff\xff\xff\xff\xff\x7f";

/// Notes the last request of [`HUGE_BYTES`] or more.
struct Watched(AtomicUsize);

#[global_allocator]
static ALLOCATOR: Watched = Watched(AtomicUsize::new(0));

// SAFETY: every call goes on to the system's allocator as it is. The trait builds the other methods on these.
unsafe impl GlobalAlloc for Watched {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() >= HUGE_BYTES {
            self.0.store(layout.size(), Relaxed);
        }
        // SAFETY: the caller meets the same terms.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller meets the same terms.
        unsafe { System.dealloc(pointer, layout) }
    }
}

pub fn pick<T: Clone>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())].clone()
}

/// Damages `bytes` in a few places.
pub fn mutate(bytes: impl Into<Vec<u8>>, random: &mut Rng) -> Vec<u8> {
    let (mut bytes, pieces) = (bytes.into(), Vec::from_iter(PIECES.split(|&byte| byte == b'~')));
    // A binary format has offsets, so a change of length spoils all that follows.
    let keeps_length = bytes.contains(&0) && random.u8(..8) > 0;
    for _ in 0..pick(random, &[1, 1, 1, 2, 2, 3, 6]) {
        let (at, piece) = (random.usize(..=bytes.len()), pick(random, &pieces));
        let end = bytes.len().min(at + pick(random, &[1, 1, 2, 4, 16]));
        let word_end = at + bytes[at..].iter().take_while(|byte| byte.is_ascii_alphanumeric()).count();
        let word_start = at - bytes[..at].iter().rev().take_while(|byte| byte.is_ascii_alphanumeric()).count();
        let elsewhere = random.usize(..=bytes.len());
        let (old, new) = match random.u8(..if keeps_length { 4 } else { 12 }) {
            0 => (at..at + 1, Vec::from_iter(bytes.get(at).map(|byte| byte ^ 1 << random.u8(..8)))),
            1 => (at..at + 1, vec![random.u8(..)]),
            2 => (at..at + piece.len(), piece.to_vec()),
            3 => (at..end, bytes[elsewhere..].iter().chain(&bytes).take(end - at).copied().collect()),
            4 | 5 => (at..at, piece.to_vec()),
            6..=8 => (word_start..word_end, piece.to_vec()),
            9 => (at..end, Vec::new()),
            10 => (at..end, bytes[at..end].repeat(pick(random, &[2, 3, 40, 300]))),
            _ => (at..bytes.len(), Vec::new()),
        };
        bytes.splice(old.start..old.end.min(bytes.len()), new);
    }
    bytes
}

/// As [`mutate`], for text.
pub fn mutate_text(text: &str, random: &mut Rng) -> String {
    String::from_utf8_lossy(&mutate(text, random)).into()
}

/// Calls `check` on `rounds` inputs that `make` gives, or on as many as [`VARIABLE`] allows time for.
pub fn fuzz<T: std::fmt::Debug>(rounds: u64, mut make: impl FnMut(&mut Rng) -> T, mut check: impl FnMut(&T)) {
    let name = std::thread::current().name().unwrap_or_default().to_string();
    let setting = std::env::var(VARIABLE).unwrap_or_default();
    let mut numbers = setting.split_terminator('@').map(|number| number.parse::<u64>().expect(VARIABLE));
    let (time, start) = (numbers.next().map(Duration::from_secs), Instant::now());
    let first = numbers.next().unwrap_or(if time.is_some() { fastrand::u32(..).into() } else { 0 });
    let ((begun, begins), test) = (channel::<u64>(), name.clone());
    std::thread::spawn(move || {
        let mut seed = first;
        loop {
            match begins.recv_timeout(HANG) {
                Ok(next) => seed = next,
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => break,
            }
        }
        _ = writeln!(std::io::stderr(), "{test} hangs on the seed {seed}");
        std::process::exit(1);
    });
    let (mut findings, mut count) = (BTreeMap::new(), 0);
    while time.map_or(count < rounds, |time| start.elapsed() < time) {
        let seed = first + count;
        begun.send(seed).unwrap();
        let input = make(&mut Rng::with_seed(seed));
        let checked = catch_unwind(AssertUnwindSafe(|| {
            check(&input);
            assert_eq!(ALLOCATOR.0.swap(0, Relaxed), 0, "that many bytes were asked for at once");
        }));
        if let Err(panic) = checked {
            let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            let message = message.unwrap_or_default();
            let kind = String::from_iter(message.chars().filter(|c| c.is_alphabetic()).take(60));
            findings
                .entry(kind)
                .or_insert_with(|| format!("seed {seed}: {message:.600}\n  on {:.900}\n", format!("{input:?}")));
        }
        count += 1;
    }
    if time.is_some() {
        _ = writeln!(std::io::stderr(), "{name}: {count} inputs");
    }
    assert!(findings.is_empty(), "\n{}", String::from_iter(findings.into_values()));
}
