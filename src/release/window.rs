//! Decides whether the maintenance window of an OSUpgrade is open.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use jiff::civil::{Date, Time};
use jiff::tz::TimeZone;
use serde::Deserialize;

use crate::fault::{Cause, Reason};
use crate::text::Span;
use crate::text::{self, deserialize_from_str, or_default};

const DAYS: [&str; 7] = [
    "Monday",
    "Tuesday",
    "Wednesday",
    "Thursday",
    "Friday",
    "Saturday",
    "Sunday",
];

/// A maintenance window: the recurring time in which a node may go out of service.
#[derive(Clone, Debug, PartialEq, Hash, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Window {
    /// The days on which the window opens. An empty list means every day.
    #[serde(default, deserialize_with = "or_default")]
    days: Vec<Day>,
    /// The local time at which the window opens.
    start: TimeOfDay,
    /// How long the window stays open, in elapsed time.
    pub duration: Span,
    /// The name of the time zone, such as `Europe/Berlin`. The default is UTC.
    #[serde(default, deserialize_with = "text::unless_empty")]
    time_zone: Option<String>,
}

/// A day of the week, as an index into [`DAYS`].
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
struct Day(usize);

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
struct TimeOfDay(Time);

/// The content of a time zone's file in the zoneinfo, or a message that says why it cannot be read.
#[derive(Clone, PartialEq, Hash)]
pub struct Zone(pub Result<Arc<[u8]>, String>);

impl Zone {
    /// Checks the name of a time zone. The name becomes a path, which must stay inside the
    /// zoneinfo.
    pub fn check_name(name: &str) -> Result<()> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "_+-".contains(c);
        ensure!(
            name.split('/')
                .all(|part| !part.is_empty() && part.chars().all(is_plain)),
            "{name:?} is not a name such as Europe/Berlin"
        );
        Ok(())
    }

    /// Parses the zone's file, or returns a message that says why the zone cannot be used.
    pub fn rules(&self) -> Result<TimeZone, String> {
        let file = self.0.as_ref()?;
        TimeZone::tzif("", file).map_err(|_| "its file in the zoneinfo is not a time zone".into())
    }
}

impl Window {
    /// Returns the name of the time zone that has to be read from the zoneinfo. Returns `None` for
    /// UTC, which needs no file.
    pub fn zone_name(&self) -> Option<&str> {
        let name = self.time_zone.as_deref();
        name.filter(|name| !["UTC", "Etc/UTC"].contains(name))
    }

    /// Checks that the window is open, and otherwise returns the cause for waiting. `now` is the
    /// time since 1970, or `None` while the clock is unset. `zone` is `None` for UTC.
    pub fn check(&self, now: Option<Duration>, zone: Option<&Zone>) -> Result<(), Cause> {
        let shut =
            |why: &str| Reason::OutsideWindow.cause(format!("waiting for the window {self}{why}"));
        let zone = zone.map_or(Ok(TimeZone::UTC), Zone::rules).map_err(|why| {
            shut(&format!(
                ", which stays closed since the time zone is unknown here: {why}"
            ))
        })?;
        let now = now.and_then(|now| Timestamp::try_from(SystemTime::UNIX_EPOCH + now).ok());
        let now = now.ok_or_else(|| shut(", which stays closed until the clock is set"))?;
        let is_open = |opening: Timestamp| {
            Duration::try_from(now.duration_since(opening)).is_ok_and(|age| age < self.duration.0)
        };
        let days = std::iter::successors(Some(zone.to_datetime(now).date()), |day| {
            day.yesterday().ok()
        });
        let mut openings = days.take(8).filter_map(|day| self.opening(day, &zone));
        openings.any(is_open).then_some(()).ok_or_else(|| shut(""))
    }

    /// Returns when the window opens on `day`, or `None` if it does not open that day. If a change
    /// of the clocks skips the start time, the start moves later by the skipped amount. If the
    /// change repeats the start time, the first occurrence counts.
    fn opening(&self, day: Date, zone: &TimeZone) -> Option<Timestamp> {
        let weekday = Day(day.weekday().to_monday_zero_offset() as usize);
        let opens = self.days.is_empty() || self.days.contains(&weekday);
        opens.then(|| zone.to_timestamp(day.to_datetime(self.start.0)).ok())?
    }
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for day in &self.days {
            write!(f, "{:.3} ", DAYS[day.0])?;
        }
        let (hour, minute) = (self.start.0.hour(), self.start.0.minute());
        let zone = self.time_zone.as_deref().unwrap_or("UTC");
        write!(f, "{hour:02}:{minute:02} {zone} for {}", self.duration)
    }
}

impl FromStr for Day {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_it =
            |name: &str| text.eq_ignore_ascii_case(name) || text.eq_ignore_ascii_case(&name[..3]);
        let day = DAYS.into_iter().position(is_it).map(Self);
        day.with_context(|| format!("{text:?} is not a day such as Sat"))
    }
}

impl FromStr for TimeOfDay {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let parts = text
            .split_once(':')
            .filter(|(_, minutes)| minutes.len() == 2);
        parts
            .and_then(|(hour, minute)| {
                Time::new(hour.parse().ok()?, minute.parse().ok()?, 0, 0).ok()
            })
            .map(Self)
            .with_context(|| format!("{text:?} is not a time such as 02:00"))
    }
}

deserialize_from_str!(Day, TimeOfDay);

#[cfg(test)]
mod tests {
    use super::*;

    fn is_open(window: &str, time: Option<&str>) -> bool {
        let window: Window = text::Tree::parse(window).unwrap().read().unwrap();
        let time = time.map(|time| humantime::parse_rfc3339_weak(time).unwrap());
        let now = time.map(|time| time.duration_since(std::time::UNIX_EPOCH).unwrap());
        // This builds a zone file with Berlin's current rule and no list of transitions.
        let header = [&b"TZif2"[..], &[0; 31], &[0, 0, 0, 1, 0, 0, 0, 4]].concat();
        let block = [&header[..], &3600_i32.to_be_bytes(), b"\0\0CET\0"].concat();
        let file = [&block[..], &block, b"\nCET-1CEST,M3.5.0,M10.5.0/3\n"].concat();
        let zone = window.zone_name().map(|_| Zone(Ok(file.into())));
        window.check(now, zone.as_ref()).is_ok()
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
    fn a_window_follows_local_time_and_keeps_its_length_when_the_clocks_change() {
        let sunday = "{days: [Sun], start: '02:30', duration: 1h, timeZone: Europe/Berlin}";
        // The hours are in UTC. The days cover winter, the night that has no 02:30, summer, the
        // night that has it twice, and winter again.
        for (day, opens, closes) in [
            ("2027-03-21", "01", "02"),
            ("2027-03-28", "01", "02"),
            ("2027-04-04", "00", "01"),
            ("2027-10-31", "00", "01"),
            ("2027-11-07", "01", "02"),
        ] {
            let times = [
                (opens, "29:59"),
                (opens, "30:00"),
                (closes, "29:59"),
                (closes, "30:00"),
            ];
            let found =
                times.map(|(hour, rest)| is_open(sunday, Some(&format!("{day} {hour}:{rest}"))));
            assert_eq!(found, [false, true, true, false], "{day}");
        }
        let midnight = "{days: [Sun], start: '00:00', duration: 1h, timeZone: Europe/Berlin}";
        assert!(is_open(midnight, Some("2027-01-02 23:30:00")));
        assert!(!is_open(midnight, Some("2027-01-03 23:30:00")));
    }

    #[test]
    fn even_a_window_that_never_closes_is_shut_while_the_clock_is_unset() {
        let always = "{days: [monday], start: '12:00', duration: 168h}";
        assert!(is_open(always, Some("2027-01-04 11:59:59")));
        assert!(!is_open(always, None));
    }
}
