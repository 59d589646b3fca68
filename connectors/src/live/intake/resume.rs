//! Lets an [`Intake`] go on where an earlier one of the same file left off.

use std::sync::Arc;

use millrun_engine::{Origin, Result};
use serde_json::{Value, json};

use super::{Content, Intake, Rules, Skip};
use crate::Format;
use crate::input::{Block, Cutter, Transcoding};
use crate::records::Head;

/// The place in a file's text up to which an intake has made items.
#[derive(Clone, Copy, Debug)]
pub(in crate::live) struct Bookmark {
    pub offset: u64,
    pub line: u64,
    /// The start and end of the text that the layout was found from, which gives the same layout again.
    pub head: (u64, u64),
    skip: Skip,
}

const SKIPS: [(Skip, &str); 3] = [(Skip::Nothing, "nothing"), (Skip::Line, "line"), (Skip::LineFeed, "line feed")];

impl Bookmark {
    pub const START: Bookmark = Bookmark { offset: 0, line: 1, head: (0, 0), skip: Skip::Nothing };

    pub fn encode(&self) -> Value {
        let skip = SKIPS.iter().find(|(skip, _)| *skip == self.skip).map(|(_, name)| name);
        json!({"offset": self.offset, "line": self.line, "head": self.head, "skip": skip})
    }

    pub fn decode(mut saved: Value) -> Option<Bookmark> {
        Some(Bookmark {
            offset: saved["offset"].as_u64()?,
            line: saved["line"].as_u64()?,
            head: serde_json::from_value(saved["head"].take()).ok()?,
            skip: SKIPS.iter().find(|(_, name)| saved["skip"] == *name)?.0,
        })
    }
}

impl<'a> Intake<'a> {
    /// The intake of UTF-8 from `bookmark` on, given the text of its `head` and the columns of its file's `folders`.
    pub fn resume(
        rules: &'a Rules,
        format: Format,
        origin: Origin,
        (bookmark, head): (Bookmark, &[u8]),
        folders: Vec<(String, Option<String>)>,
    ) -> Result<Intake<'a>> {
        let mut intake = Intake::new(rules, format, Origin { offset: bookmark.head.0, ..origin.clone() });
        (intake.transcoding, intake.folders) = (Transcoding::Utf8, folders);
        if !head.is_empty() {
            intake.push_text(Block::copy_of(head))?;
            intake.sniff(Head::Whole)?;
            intake.items.clear();
        }
        (intake.cutter, intake.skip) = (Cutter::new(Arc::clone(&intake.framing), origin, usize::MAX), bookmark.skip);
        Ok(intake)
    }

    pub fn bookmark(&self) -> Bookmark {
        let &Origin { offset, line, .. } = self.origin();
        Bookmark { offset, line, head: self.head, skip: self.skip }
    }

    /// Drops all that was made but the header.
    pub fn drop_rows(&mut self) {
        self.items.retain(|item| matches!(item.note.content, Content::Header(_)));
    }

    /// Goes on with the first line that starts after `offset`, unless the layout is still unknown.
    pub fn leap_to(&mut self, offset: u64) -> bool {
        if self.is_decided() {
            let origin = Origin { offset, ..self.origin().clone() };
            (self.cutter, self.skip) = (Cutter::new(Arc::clone(&self.framing), origin, usize::MAX), Skip::Line);
        }
        self.is_decided()
    }
}
