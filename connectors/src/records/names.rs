//! The columns of an input, numbered in the order in which they were met.

use foldhash::{HashMap, HashSet};
pub(super) use millrun_engine::fold_name as fold;

/// A header's names, made distinct: an empty one becomes `column3` if it is the third, and a second `a` becomes `a_1`.
pub(super) fn distinct(names: Vec<&str>) -> Vec<String> {
    let mut taken: HashSet<String> = names.iter().map(|name| fold(name)).collect();
    let mut repeats: HashMap<String, usize> = HashMap::default();
    let rename = |(position, name): (usize, &str)| {
        let base = if name.is_empty() { format!("column{}", position + 1) } else { name.to_string() };
        let repeats = repeats.entry(fold(name)).or_insert(0);
        if name.is_empty() && taken.insert(fold(&base)) {
            return base;
        }
        loop {
            *repeats += 1;
            if *repeats == 1 && !name.is_empty() {
                return base;
            }
            let renamed = format!("{base}_{}", *repeats - 1);
            if taken.insert(fold(&renamed)) {
                return renamed;
            }
        }
    };
    names.into_iter().enumerate().map(rename).collect()
}

/// Column names and their numbers, which are called slots.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub(super) struct Names {
    spelled: Vec<String>,
    /// Whether the slot is a column of the input, and not just a path into a nested value.
    outermost: Vec<bool>,
    exact: HashMap<String, usize>,
    folded: HashMap<String, usize>,
}

impl Names {
    pub fn len(&self) -> usize {
        self.spelled.len()
    }

    pub fn name(&self, slot: usize) -> &str {
        &self.spelled[slot]
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> {
        self.spelled.iter().map(String::as_str)
    }

    pub fn is_outermost(&self, slot: usize) -> bool {
        self.outermost[slot]
    }

    /// The slot of `name`; an exact match wins.
    pub fn find(&self, name: &str) -> Option<usize> {
        self.exact.get(name).or_else(|| self.folded.get(&fold(name))).copied()
    }

    /// The slot of `name`, which is new if no name is like it.
    pub fn find_or_add(&mut self, name: &str, outermost: bool) -> usize {
        let slot = self.find(name).unwrap_or_else(|| self.add(name, outermost));
        self.outermost[slot] |= outermost;
        slot
    }

    /// A new slot, even if another name differs only in letter case.
    pub fn add(&mut self, name: &str, outermost: bool) -> usize {
        let slot = self.len();
        self.spelled.push(name.to_string());
        self.outermost.push(outermost);
        self.exact.insert(name.to_string(), slot);
        self.folded.entry(fold(name)).or_insert(slot);
        slot
    }

    /// The slot here of a slot of `other`. Names that `other` keeps apart stay apart.
    pub fn adopt(&mut self, other: &Names, slot: usize) -> usize {
        let (name, outermost) = (other.name(slot), other.outermost[slot]);
        match self.find(name).map(|found| self.name(found)) {
            Some(like) if like != name && other.exact.contains_key(like) => self.add(name, outermost),
            _ => self.find_or_add(name, outermost),
        }
    }

    /// Forgets all but the first `len` names.
    pub fn truncate(&mut self, len: usize) {
        for name in self.spelled.drain(len..) {
            self.exact.remove(&name);
            let folded = fold(&name);
            if self.folded.get(&folded).is_some_and(|&slot| slot >= len) {
                self.folded.remove(&folded);
            }
        }
        self.outermost.truncate(len);
    }
}
