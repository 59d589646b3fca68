//! Reads the members of objects into columns.
//!
//! Records mostly repeat their keys in one order. So each key remembers the one that came after it, as the very bytes
//! from the end of a value to the start of the next, and one comparison stands in for parsing and looking up a key.

use foldhash::HashMap;

use super::syntax::{Json, MOST_DEPTH, Refusal, Scanned, broken};
use crate::records::table::{Cell, Table, word};
use crate::records::value::{Syntax, Value, escape_bytes};

/// The most fields that the records of an input may have between them, where all are wanted.
pub(super) const MOST_FIELDS: usize = 2000;
/// Keys are forgotten when there are more, as there are when data serves as keys.
const MOST_KEYS: usize = 4 * MOST_FIELDS;
/// The key that stands for a whole record. As a guess it is always wrong.
const ROOT: usize = 0;

#[derive(Debug, Default)]
struct Key {
    /// What leads up to its value, such as `, "name": `.
    lead: Box<[u8]>,
    /// The first 16 bytes of the lead, and a mask of those that it has.
    start: [u64; 2],
    mask: [u64; 2],
    /// The key that followed it last time.
    next: usize,
    /// The slot of its column, if that is wanted.
    slot: Option<usize>,
    /// Whether fields nested in its value are wanted.
    enters: bool,
    /// The first key in its value last time, and all such keys by their leads.
    first: usize,
    members: HashMap<Box<[u8]>, usize>,
    path: String,
}

#[inline(always)]
fn words(bytes: &[u8], at: usize) -> [u64; 2] {
    [word(bytes, at), word(bytes, at + 8)]
}

impl Key {
    #[inline(always)]
    fn leads_at(&self, bytes: &[u8], at: usize) -> bool {
        let [low, high] = words(bytes, at);
        (low & self.mask[0] ^ self.start[0]) | (high & self.mask[1] ^ self.start[1]) == 0
            && (self.lead.len() <= 16 || bytes[at..].starts_with(&self.lead))
    }
}

#[derive(Debug)]
pub(super) struct Keys {
    keys: Vec<Key>,
    /// For each slot, the key that last gave it a value.
    givers: Vec<usize>,
}

impl Keys {
    pub fn new() -> Keys {
        Keys { keys: vec![Key { start: [1, 0], ..Key::default() }], givers: Vec::new() }
    }

    /// Reads the object at `start` as the table's next row. If it is refused, [`Keys::undo`] tidies up.
    #[inline]
    pub fn record(&mut self, json: &mut Json, start: usize, table: &mut Table) -> Scanned {
        if self.keys.len() > MOST_KEYS {
            *self = Keys::new();
        }
        loop {
            let scanned = self.object(json, start, ROOT, 1, table);
            if scanned != Err(Refusal::Again) {
                return scanned;
            }
            *self = Keys::new();
            self.undo(table, table.names.len());
        }
    }

    /// Takes back an unfinished row, and all but the first `names` columns.
    pub fn undo(&mut self, table: &mut Table, names: usize) {
        table.columns.iter_mut().for_each(|cells| cells.truncate(table.records.len()));
        if table.names.len() > names {
            table.names.truncate(names);
            table.fit_columns();
            *self = Keys::new();
        }
    }

    fn object(&mut self, json: &mut Json, mut at: usize, parent: usize, depth: usize, table: &mut Table) -> Scanned {
        if depth > MOST_DEPTH {
            return Err(Refusal::TooDeep);
        }
        let (bytes, row) = (json.bytes, table.records.len());
        let (mut previous, mut id) = (None::<usize>, self.keys[parent].first);
        loop {
            if self.keys[id].leads_at(bytes, at) {
                at += self.keys[id].lead.len();
                if json.byte(at) <= b' ' {
                    at = json.spaces(at);
                }
            } else {
                let mut name = json.spaces(if previous.is_none() { at + 1 } else { at });
                match (json.byte(name), previous) {
                    (b'}', _) => return Ok(name + 1),
                    (b',', Some(_)) => name = json.spaces(name + 1),
                    (_, Some(_)) => return Err(broken(name)),
                    (_, None) => {}
                }
                let (name_end, value) = json.key(name)?;
                id = self.look_up(parent, &bytes[at..value], &bytes[name..name_end], table)?;
                match previous {
                    Some(previous) => self.keys[previous].next = id,
                    None => self.keys[parent].first = id,
                }
                at = value;
            }
            let Key { slot, enters, .. } = self.keys[id];
            let end = if enters && json.byte(at) == b'{' {
                self.object(json, at, id, depth + 1, table)?
            } else {
                json.value(at, depth)?
            };
            if let Some(slot) = slot {
                if table.columns[slot].len() != row {
                    self.make_room(id, slot, table)?;
                }
                table.columns[slot].push(if json.byte(at) == b'n' { Cell::default() } else { Cell::new(at, end) });
                self.givers[slot] = id;
            }
            if json.byte(end) == b'}' {
                return Ok(end + 1);
            }
            (at, previous, id) = (end, Some(id), self.keys[id].next);
        }
    }

    /// Makes a column end just before this row: earlier rows may have lacked its key, or this one may repeat it.
    #[inline(never)]
    fn make_room(&mut self, id: usize, slot: usize, table: &mut Table) -> Result<(), Refusal> {
        let row = table.records.len();
        if table.columns[slot].len() > row {
            // Of two equal keys the last wins. Two that differ in letter case, in one object, are two columns.
            let (this, other) = (&self.keys[id].path, &self.keys[self.givers[slot]].path);
            if this != other {
                let newcomer = if this == table.names.name(slot) { other } else { this };
                if table.names.len() >= MOST_FIELDS {
                    return Err(Refusal::TooManyFields);
                }
                table.names.add(newcomer, table.names.is_outermost(slot));
                table.fit_columns();
                return Err(Refusal::Again);
            }
        }
        table.columns[slot].resize(row, Cell::default());
        Ok(())
    }

    /// The member of `parent` with this lead, whose `name` is still in quotes.
    #[inline(never)]
    fn look_up(&mut self, parent: usize, lead: &[u8], name: &[u8], table: &mut Table) -> Result<usize, Refusal> {
        if let Some(&id) = self.keys[parent].members.get(lead) {
            return Ok(id);
        }
        let name =
            Value::new(name, Syntax::Json).map_or_else(|_| escape_bytes(&name[1..name.len() - 1]), |name| name.text);
        let outermost = parent == ROOT;
        let path = if outermost { name.into_owned() } else { format!("{}.{name}", self.keys[parent].path) };
        let named = table.wanted.names(&path);
        let wanted = named || (outermost && table.wanted.all);
        let has_room = named || table.names.len() < MOST_FIELDS || table.names.find(&path).is_some();
        if wanted && !has_room {
            return Err(Refusal::TooManyFields);
        }
        // The names of unwanted fields are kept too, to suggest one for a misspelt name.
        let slot = ((named || outermost) && has_room).then(|| table.names.find_or_add(&path, outermost));
        table.fit_columns();
        self.givers.resize(table.names.len(), ROOT);

        let id = self.keys.len();
        self.keys[parent].members.insert(lead.into(), id);
        self.keys.push(Key {
            lead: lead.into(),
            start: words(lead, 0),
            mask: words(&[0xff; 16][..lead.len().min(16)], 0),
            slot: slot.filter(|_| wanted),
            enters: table.wanted.looks_into(&path),
            path,
            ..Key::default()
        });
        Ok(id)
    }
}
