//! Gets the most from the processor: vector code picked at run time, and a core for each lane.

/// Calls `work`, compiled for the wide vectors of this processor, if it has them. Only code that is inlined into
/// `work` gains.
#[inline(always)]
pub fn vectorized<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("bmi1") && is_x86_feature_detected!("bmi2") {
        #[target_feature(enable = "avx2,bmi1,bmi2")]
        fn wide<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: the processor has these features.
        return unsafe { wide(work) };
    }
    work()
}

/// What `convert` makes of each of `items`, in vectors if it can be. `collect` would not be inlined into them.
#[inline(always)]
pub fn mapped<T: Copy, U>(items: &[T], convert: impl Fn(T) -> U) -> Vec<U> {
    let mut results = Vec::with_capacity(items.len());
    let slots = results.spare_capacity_mut();
    vectorized(
        #[inline(always)]
        move || slots.iter_mut().zip(items).for_each(|(slot, &item)| _ = slot.write(convert(item))),
    );
    // SAFETY: there was room for each item's result, and so each was written.
    unsafe { results.set_len(items.len()) };
    results
}

/// The float nearest to each of `integers`. AVX2 has no such conversion, so their halves become the low bits of two floats.
pub fn to_floats(integers: &[i64]) -> Vec<f64> {
    const LOW: f64 = (1_u64 << 52) as f64;
    const HIGH: f64 = (1_u128 << 84) as f64;
    const SIGN: u64 = 1 << 63;
    mapped(integers, |integer| {
        let bits = integer as u64 ^ SIGN;
        let high = f64::from_bits(HIGH.to_bits() | bits >> 32) - (HIGH + SIGN as f64 + LOW);
        high + f64::from_bits(LOW.to_bits() | bits & 0xffff_ffff)
    })
}

/// The highest of `numbers`, or 0. One pass in vectors can spare a loop its check of each index.
pub fn highest(numbers: &[u32]) -> u32 {
    vectorized(|| numbers.iter().fold(0, |highest, &number| number.max(highest)))
}

/// Whether all `numbers` are in `range`, by one pass in vectors.
pub fn all_within(numbers: &[i64], range: &std::ops::Range<i64>) -> bool {
    let (start, end) = (range.start, range.end);
    vectorized(|| numbers.iter().fold(0, |out, &number| out | u64::from((number < start) | (number >= end)))) == 0
}

/// For each lane in turn, what moves the calling thread to a core of its own, and then leaves it free to move again.
/// A scheduler can take longer to spread new threads than a short job runs.
#[cfg(target_os = "linux")]
pub(crate) fn moves_to_own_cores() -> impl Iterator<Item = impl FnOnce() + Send> {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
    let allowed = sched_getaffinity(None).unwrap_or_default();
    let mut cores: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
    // Starting after this thread's core leaves it free to finish starting the job, and keeps jobs apart.
    let (own, mut only) = (sched_getcpu(), CpuSet::new());
    cores.sort_by_key(|&core| core <= own);
    cores.into_iter().map(move |core| {
        only.clear();
        only.set(core);
        move || _ = sched_setaffinity(None, &only).and_then(|()| sched_setaffinity(None, &allowed))
    })
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn moves_to_own_cores() -> impl Iterator<Item = fn()> {
    std::iter::empty()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_become_the_floats_that_a_cast_gives() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut integers = vec![0, -1, i64::MIN, i64::MAX, (1 << 53) + 1, (1 << 53) + 3];
        integers.extend((0..5001).map(|_| random.i64(..) >> random.u32(..64)));
        let bits = |floats: Vec<f64>| Vec::from_iter(floats.iter().map(|float| float.to_bits()));
        assert_eq!(bits(to_floats(&integers)), bits(integers.iter().map(|&integer| integer as f64).collect()));
    }
}
