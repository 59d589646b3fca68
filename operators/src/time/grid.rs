//! The arithmetic of tumbling and sliding windows.
//!
//! Window `k` is `[k * slide, k * slide + size)`. The starts and ends of all windows cut time into *panes*, at most two
//! for each slide, and a row is folded only into its pane. Pane `2k` begins with window `k` and lasts until the next
//! end of a window; pane `2k + 1` is the rest of that slide.

use std::ops::{Range, RangeInclusive};

use arrow::array::{Int64Array, RecordBatch};
use chrono_tz::Tz;
use millrun_engine::{Error, Result, all_within};

use super::scale::{from_local, offset_at};
use super::{DAY, integers, with_bounds};

/// The most windows that one row may belong to.
const MAX_OVERLAP: i64 = 100_000;
/// Beyond all times and durations that a job takes, and small enough for their sums.
const HORIZON: i64 = 1 << 60;

/// Windows of one size at even steps.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    size: i64,
    slide: i64,
    /// The whole slides in a window.
    overlap: i64,
    /// The zone whose midnights the windows begin and end at.
    zone: Option<Tz>,
}

impl Grid {
    /// Windows of `size` that begin every `slide`. If both are whole days, they are the days of `zone`.
    pub fn new(size: i64, slide: i64, zone: Tz) -> Result<Grid> {
        if size <= 0 || slide <= 0 {
            return Err(Error::Usage("--window and --slide must be at least a microsecond".into()));
        }
        if slide > size {
            return Err(Error::Usage("--slide is longer than --window, so some rows would be in no window".into()));
        }
        let overlap = size / slide;
        if overlap > MAX_OVERLAP {
            return Err(Error::Usage(format!(
                "each row would be in {overlap} windows, and the limit is {MAX_OVERLAP}; lengthen --slide"
            )));
        }
        let zone = (zone != Tz::UTC && size % DAY == 0 && slide % DAY == 0).then_some(zone);
        Ok(Grid { size, slide, overlap, zone })
    }

    pub(super) fn size(&self) -> i64 {
        self.size
    }

    /// Whether each pane is a whole window, and each window one pane.
    pub(super) fn is_tumbling(&self) -> bool {
        self.size == self.slide
    }

    fn place(&self, local: i64) -> i64 {
        self.zone.map_or(local, |zone| from_local(zone, local))
    }

    /// `time` on the scale that windows are even on. In a zone, that is the start of its day.
    fn local(&self, time: i64) -> i64 {
        let time = time.clamp(-HORIZON, HORIZON);
        let Some(zone) = self.zone else { return time };
        let day = (time + offset_at(zone, time)).div_euclid(DAY) * DAY;
        // A clock that is set back across midnight does not bring the day before back.
        if self.place(day + DAY) <= time { day + DAY } else { day }
    }

    pub(super) fn start(&self, window: i64) -> i64 {
        self.place(window * self.slide)
    }

    pub(super) fn end(&self, window: i64) -> i64 {
        self.place(window * self.slide + self.size)
    }

    /// The first window that ends after `time`. At a watermark of `time`, all before it have fired.
    pub(super) fn first(&self, time: i64) -> i64 {
        (self.local(time) - self.size).div_euclid(self.slide) + 1
    }

    /// The last window that has begun at `time`.
    pub(super) fn last(&self, time: i64) -> i64 {
        self.local(time).div_euclid(self.slide)
    }

    /// The windows that hold any of these panes.
    pub(super) fn windows(&self, panes: RangeInclusive<i64>) -> Range<i64> {
        (panes.start() >> 1) + (panes.start() & 1) - self.overlap..(panes.end() >> 1) + 1
    }

    /// The pane of `time`, and the times that share it.
    fn pane(&self, time: i64) -> (i64, Range<i64>) {
        let local = self.local(time);
        let last = local.div_euclid(self.slide);
        let (start, cut) = (last * self.slide, last * self.slide + self.size % self.slide);
        let (pane, from, to) =
            if local < cut { (2 * last, start, cut) } else { (2 * last + 1, cut, start + self.slide) };
        (pane, self.place(from)..self.place(to))
    }

    /// The pane of each time.
    pub fn panes(&self, times: &[i64]) -> Int64Array {
        // Neighbouring rows mostly share a pane, which spares the division.
        let (mut pane, mut shared) = times.first().map_or((0, 0..0), |&time| self.pane(time));
        if all_within(times, &shared) {
            return vec![pane; times.len()].into();
        }
        let find = |&time: &i64| {
            if !shared.contains(&time) {
                (pane, shared) = self.pane(time);
            }
            pane
        };
        times.iter().map(find).collect::<Vec<_>>().into()
    }

    /// Replaces the first column of `results`, a pane, by the bounds of the last window that holds it.
    pub fn label(&self, results: &RecordBatch) -> Result<RecordBatch> {
        let runs = integers(results, 0).chunk_by(|a, b| a == b);
        let bounds =
            runs.flat_map(|run| std::iter::repeat_n((self.start(run[0] >> 1), self.end(run[0] >> 1)), run.len()));
        with_bounds(results, 1, bounds.unzip())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pane_is_in_just_the_windows_that_hold_its_times() {
        for (size, slide) in [(1, 1), (10, 10), (30, 10), (10, 4), (7, 6)] {
            let grid = Grid::new(size, slide, Tz::UTC).unwrap();
            let times = Vec::from_iter(-40..40);
            for (&time, &pane) in times.iter().zip(grid.panes(&times).values()) {
                let holding = (-99..99).filter(|k| (k * slide..k * slide + size).contains(&time));
                assert!(holding.eq(grid.windows(pane..=pane)));
                assert_eq!(grid.first(time)..grid.last(time) + 1, grid.windows(pane..=pane));
            }
        }
    }

    #[test]
    fn days_follow_the_zone_through_its_changes() {
        let at = |text: &str| chrono::DateTime::parse_from_rfc3339(text).unwrap().timestamp_micros();
        for (zone, time, start, end) in [
            (Tz::Europe__Berlin, "2026-03-29T12:00:00Z", "2026-03-28T23:00:00Z", "2026-03-29T22:00:00Z"),
            (Tz::Europe__Berlin, "2026-10-25T22:59:59Z", "2026-10-24T22:00:00Z", "2026-10-25T23:00:00Z"),
            // This day had no midnight.
            (Tz::America__Sao_Paulo, "2018-11-04T03:00:00Z", "2018-11-04T03:00:00Z", "2018-11-05T02:00:00Z"),
            // A minute after this midnight, clocks went back to the day before.
            (Tz::America__St_Johns, "2006-10-29T03:00:00Z", "2006-10-29T02:30:00Z", "2006-10-30T03:30:00Z"),
        ] {
            let grid = Grid::new(DAY, DAY, zone).unwrap();
            let window = grid.panes(&[at(time)]).value(0) >> 1;
            assert_eq!((grid.start(window), grid.end(window)), (at(start), at(end)), "{zone}");
            assert!(grid.first(i64::MIN) < window && window < grid.first(i64::MAX));
        }
    }
}
