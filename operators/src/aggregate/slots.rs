//! State of a fixed size for each group, and the loop that folds a batch into it.

use arrow::buffer::NullBuffer;
use millrun_engine::highest;

use crate::cpu::prefetch;

/// The rows of one turn of the loop.
const BLOCK: usize = 8;
/// Slots of more than this many bytes in all are fetched some blocks ahead.
const CACHED_BYTES: usize = 512 << 10;
const BLOCKS_AHEAD: usize = 10;

/// One `T` for each group, in one allocation.
pub(super) struct Slots<T> {
    slots: Vec<T>,
    empty: T,
}

impl<T: Clone> Slots<T> {
    /// No slots yet. `empty` is the state of a group that has had no row.
    pub fn new(empty: T) -> Self {
        Slots { slots: Vec::new(), empty }
    }

    /// All slots, of which there are now at least `count`.
    pub fn grown(&mut self, count: usize) -> &mut [T] {
        if count > self.slots.len() {
            self.slots.resize(count, self.empty.clone());
        }
        &mut self.slots
    }

    /// The state of `group`, which may be one that was never seen.
    pub fn get(&self, group: u32) -> &T {
        self.slots.get(group as usize).unwrap_or(&self.empty)
    }

    /// The state of `group`, to change. Slots are added as needed.
    pub fn entry(&mut self, group: u32) -> &mut T {
        &mut self.grown(group as usize + 1)[group as usize]
    }

    /// Moves `count` on past the slots that pass `test`.
    pub fn advance_while(&self, count: &mut usize, test: impl Fn(&T) -> bool) {
        *count += self.slots[*count..].iter().take_while(|slot| test(slot)).count();
    }

    /// The states of `groups`.
    pub fn select(&self, groups: &[u32]) -> impl ExactSizeIterator<Item = &T> {
        groups.iter().map(|&group| self.get(group))
    }

    /// Calls `add` with the slot and the index of each row that is not null.
    ///
    /// Callers cut their values to `groups.len()` and move the slice into `add`, which removes its bounds check.
    #[inline(always)]
    pub fn fold(
        &mut self,
        groups: &[u32],
        group_count: usize,
        nulls: Option<&NullBuffer>,
        mut add: impl FnMut(&mut T, usize),
    ) {
        match (self.grown(group_count), nulls.filter(|nulls| nulls.null_count() > 0)) {
            ([only], None) => {
                // A local copy stays in registers.
                let mut slot = only.clone();
                for row in 0..groups.len() {
                    add(&mut slot, row);
                }
                *only = slot;
            }
            (slots, None) => {
                assert!(groups.is_empty() || (highest(groups) as usize) < slots.len());
                let (blocks, rest) = groups.as_chunks::<BLOCK>();
                let is_large = size_of_val(slots) > CACHED_BYTES;
                for (index, &block) in blocks.iter().enumerate() {
                    if is_large && let Some(ahead) = blocks.get(index + BLOCKS_AHEAD) {
                        ahead.iter().for_each(|&group| prefetch(slots.as_ptr().wrapping_add(group as usize)));
                    }
                    // SAFETY: a block lies within the rows. Knowing so spares `add` its bounds checks.
                    unsafe { std::hint::assert_unchecked(index * BLOCK + (BLOCK - 1) < groups.len()) };
                    for (offset, group) in block.into_iter().enumerate() {
                        // SAFETY: the highest group has a slot.
                        add(unsafe { slots.get_unchecked_mut(group as usize) }, index * BLOCK + offset);
                    }
                }
                for row in groups.len() - rest.len()..groups.len() {
                    add(&mut slots[groups[row] as usize], row);
                }
            }
            (slots, Some(nulls)) => {
                for row in nulls.valid_indices() {
                    add(&mut slots[groups[row] as usize], row);
                }
            }
        }
    }

    pub fn memory(&self) -> usize {
        self.slots.capacity() * size_of::<T>()
    }
}

/// With up to this many groups, neighbouring rows are often of the same one.
pub(super) const FEW_GROUPS: usize = 16;

/// The sums of each row's `terms`, by group. Neighbouring rows add to different copies of a sum, so that none waits
/// for the one before it.
#[inline(always)]
pub(super) fn sum_few_groups<const N: usize>(
    groups: &[u32],
    terms: impl Fn(usize) -> [i64; N],
) -> [[i64; N]; FEW_GROUPS] {
    let add = |sums: &mut [i64; N], terms: [i64; N]| *sums = std::array::from_fn(|index| sums[index] + terms[index]);
    let (mut copies, (blocks, rest)) = ([[[0; N]; FEW_GROUPS]; BLOCK], groups.as_chunks::<BLOCK>());
    for (index, block) in blocks.iter().copied().enumerate() {
        for (offset, (copy, group)) in copies.iter_mut().zip(block).enumerate() {
            add(&mut copy[group as usize % FEW_GROUPS], terms(index * BLOCK + offset));
        }
    }
    let mut sums = [[0; N]; FEW_GROUPS];
    (groups.len() - rest.len()..groups.len()).for_each(|row| add(&mut sums[groups[row] as usize], terms(row)));
    copies.iter().for_each(|copy| sums.iter_mut().zip(copy).for_each(|(sum, &terms)| add(sum, terms)));
    sums
}
