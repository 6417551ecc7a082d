//! Shows the progress of a download, a write or a read. A terminal gets a progress bar. Any other
//! standard error gets a line in the log now and then.

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use bytesize::ByteSize;

use super::output;
use crate::image::{ImageStep, Progress};
use crate::text::COLUMNS;

/// The time between two drawings of the bar. It is long enough that the bar takes only a small
/// share of a serial line at 115200 baud.
const BAR_INTERVAL: Duration = Duration::from_millis(250);
const LINE_INTERVAL: Duration = Duration::from_secs(10);
const BAR_WIDTH: usize = 20;
/// The columns that the brackets of the bar and the figures after it can take.
const FIGURES_WIDTH: usize = " [] 100% 1023.9 MiB, 1023.9 MiB/s, 99:59 left".len();

/// Shows progress on standard error, and limits how often that happens.
pub struct Meter {
    is_terminal: bool,
    /// The last progress, and the moment at which it came.
    last: Option<(Progress, Instant)>,
    /// The moment at which the present step began.
    started: Instant,
    /// The moment at which progress was last shown, or the present step began.
    shown: Instant,
}

impl Meter {
    pub fn new() -> Self {
        Self {
            is_terminal: io::stderr().is_terminal(),
            last: None,
            started: Instant::now(),
            shown: Instant::now(),
        }
    }

    pub fn show(&mut self, progress: Progress) {
        let last = self.last.replace((progress, Instant::now()));
        let is_new = last.is_none_or(|(last, at)| {
            // A wait is reported many times a second, so after a gap this is another wait.
            let has_gap = last.step == ImageStep::Waiting && at.elapsed() > Duration::from_secs(2);
            last.step != progress.step || last.bytes > progress.bytes || has_gap
        });
        if is_new {
            (self.started, self.shown) = (Instant::now(), Instant::now());
        }
        let interval = if self.is_terminal {
            BAR_INTERVAL
        } else {
            LINE_INTERVAL
        };
        if self.shown.elapsed() < interval {
            return;
        }
        self.shown = Instant::now();
        let line = describe(progress, self.started.elapsed(), self.is_terminal);
        match self.is_terminal {
            true => output::draw_bar(&line),
            false => log::info!("{line}"),
        }
    }
}

fn describe(progress: Progress, elapsed: Duration, with_bar: bool) -> String {
    let mut line = progress.step.to_string();
    if progress.step == ImageStep::Waiting {
        return format!("{line}, {}s", elapsed.as_secs());
    }
    let fraction = progress.fraction.map(|fraction| fraction.clamp(0.0, 1.0));
    if let Some(fraction) = fraction {
        let width = BAR_WIDTH.min((COLUMNS - 1).saturating_sub(line.len() + FIGURES_WIDTH));
        if with_bar && width > 0 {
            let done = "#".repeat((fraction * width as f64) as usize);
            line += &format!(" [{done:.<width$}]");
        }
        line += &format!(" {}%", (fraction * 100.0) as u8);
    }
    let rate = ByteSize((progress.bytes as f64 / elapsed.as_secs_f64()) as u64);
    line += &format!(" {}, {rate}/s", ByteSize(progress.bytes));
    if let Some(fraction) = fraction.filter(|&fraction| fraction >= 0.001) {
        let left = (elapsed.as_secs_f64() * (1.0 - fraction) / fraction).ceil() as u64;
        line += &format!(", {}:{:02} left", left / 60, left % 60);
    }
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_line_has_the_rate_and_the_time_left() {
        let mut progress = Progress {
            step: ImageStep::Writing,
            bytes: 256 << 20,
            fraction: Some(0.25),
        };
        let line = |progress, bar| describe(progress, Duration::from_secs(32), bar);
        assert_eq!(
            line(progress, true),
            "writing [#####...............] 25% 256.0 MiB, 8.0 MiB/s, 1:36 left"
        );
        progress.fraction = None;
        assert_eq!(line(progress, false), "writing 256.0 MiB, 8.0 MiB/s");
    }

    #[test]
    fn a_step_with_a_long_name_gets_a_shorter_bar() {
        let progress = Progress {
            step: ImageStep::Packing("unpacking the old image"),
            bytes: 1000 << 20,
            fraction: Some(0.1),
        };
        let line = describe(progress, Duration::from_secs(1), true);
        assert!(line.len() < COLUMNS && line.contains("[#."), "{line}");
    }
}
