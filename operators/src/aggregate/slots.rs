//! State of a fixed size for each group.

/// One `T` for each group, in one allocation.
pub(super) struct Slots<T> {
    slots: Vec<T>,
    empty: T,
}

impl<T: Copy> Slots<T> {
    /// No slots yet. `empty` is the state of a group that has had no row.
    pub fn new(empty: T) -> Self {
        Slots { slots: Vec::new(), empty }
    }

    /// All slots, of which there are now at least `count`.
    pub fn grown(&mut self, count: usize) -> &mut [T] {
        if count > self.slots.len() {
            self.slots.resize(count, self.empty);
        }
        &mut self.slots
    }

    /// The state of `group`, which may be one that was never seen.
    pub fn get(&self, group: u32) -> T {
        *self.slots.get(group as usize).unwrap_or(&self.empty)
    }

    /// The states of `groups`.
    pub fn select(&self, groups: &[u32]) -> impl ExactSizeIterator<Item = T> + Clone {
        groups.iter().map(|&group| self.get(group))
    }

    pub fn memory(&self) -> usize {
        self.slots.capacity() * size_of::<T>()
    }
}
