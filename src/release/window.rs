//! The maintenance window, in UTC.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::config::Span;
use crate::fault::{Cause, Reason};
use crate::text::{deserialize_from_str, or_default};

const DAY: u64 = 24 * 60 * 60;
/// 1970 began on a Thursday.
const DAYS: [&str; 7] = [
    "Thursday",
    "Friday",
    "Saturday",
    "Sunday",
    "Monday",
    "Tuesday",
    "Wednesday",
];

#[derive(Clone, Debug, PartialEq, Hash, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Window {
    /// On which it opens; none means every day.
    #[serde(default, deserialize_with = "or_default")]
    days: Vec<Day>,
    start: TimeOfDay,
    duration: Span,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
struct Day(u64);

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
struct TimeOfDay(u64);

impl Window {
    /// `now` counts from 1970, and is `None` while the clock is unset.
    pub fn check(&self, now: Option<Duration>) -> Result<(), Cause> {
        let shut = |why: &str| {
            Err(Reason::OutsideWindow.cause(format!("waiting for the window {self}{why}")))
        };
        let Some(now) = now.map(|now| now.as_secs()) else {
            return shut(", which stays shut until the clock is set");
        };
        let days = (0..=7).filter_map(|back| (now / DAY).checked_sub(back));
        let mut openings = days
            .filter(|day| self.days.is_empty() || self.days.contains(&Day(day % 7)))
            .map(|day| day * DAY + self.start.0);
        match openings.any(|opening| (opening..opening + self.duration.0.as_secs()).contains(&now))
        {
            true => Ok(()),
            false => shut(""),
        }
    }
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for day in &self.days {
            write!(f, "{:.3} ", DAYS[day.0 as usize])?;
        }
        let (minutes, length) = (
            self.start.0 / 60,
            humantime::format_duration(self.duration.0),
        );
        write!(
            f,
            "{:02}:{:02} UTC for {length}",
            minutes / 60,
            minutes % 60
        )
    }
}

impl FromStr for Day {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_it =
            |name: &str| text.eq_ignore_ascii_case(name) || text.eq_ignore_ascii_case(&name[..3]);
        let day = DAYS.into_iter().position(is_it).map(|day| Self(day as u64));
        day.with_context(|| format!("{text:?} is not a day such as Sat"))
    }
}

impl FromStr for TimeOfDay {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let below =
            |limit, digits: &str| digits.parse::<u64>().ok().filter(|&number| number < limit);
        let time = text
            .split_once(':')
            .filter(|(_, minutes)| minutes.len() == 2);
        let seconds = time
            .and_then(|(hours, minutes)| Some(below(24, hours)? * 3600 + below(60, minutes)? * 60));
        seconds
            .map(Self)
            .with_context(|| format!("{text:?} is not a time such as 02:00"))
    }
}

deserialize_from_str!(Day, TimeOfDay);

#[cfg(test)]
mod tests {
    use super::*;

    fn is_open(window: &str, time: Option<&str>) -> bool {
        let window: Window = crate::text::yaml(window).unwrap().unwrap();
        let time = time.map(|time| humantime::parse_rfc3339_weak(time).unwrap());
        let now = time.map(|time| time.duration_since(std::time::UNIX_EPOCH).unwrap());
        window.check(now).is_ok()
    }

    #[test]
    fn a_window_opens_on_its_days_and_may_run_past_midnight() {
        let saturday_night = "{days: [Sat], start: '23:00', duration: 2h}";
        for (time, expected) in [
            ("2027-01-01 23:30:00", false),
            ("2027-01-02 00:30:00", false),
            ("2027-01-02 22:59:59", false),
            ("2027-01-02 23:00:00", true),
            ("2027-01-03 00:59:59", true),
            ("2027-01-03 01:00:00", false),
        ] {
            assert_eq!(is_open(saturday_night, Some(time)), expected, "{time}");
        }
        assert!(is_open(
            "{start: 2:00, duration: 1h}",
            Some("2027-01-05 02:10:00")
        ));
    }

    #[test]
    fn even_a_window_that_never_closes_is_shut_while_the_clock_is_unset() {
        let always = "{days: [monday], start: '12:00', duration: 168h}";
        assert!(is_open(always, Some("2027-01-04 11:59:59")));
        assert!(!is_open(always, None));
    }
}
