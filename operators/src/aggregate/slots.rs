//! State of a fixed size for each group, and the loop that folds a batch into it.

use arrow::buffer::NullBuffer;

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
                for (row, &group) in groups.iter().enumerate() {
                    add(&mut slots[group as usize], row);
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
