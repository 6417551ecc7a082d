//! The variables of an environment, read as U-Boot would import them.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};

use crate::config::check_variable_name;

/// The most assignments that a text file may have. There is a limit because setting one variable
/// searches all the others.
const MAX_ASSIGNMENTS: usize = 5000;

/// The variables of a U-Boot environment, in memory.
///
/// The entries are kept byte for byte and in order, because values need not be UTF-8, and U-Boot
/// gives backslashes a meaning that the Linux tools do not.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Env {
    entries: Vec<Vec<u8>>,
}

impl Env {
    /// Parses the data area that follows a copy's header. Fails if an entry has no name.
    pub fn parse(data: &[u8]) -> Result<Self> {
        let entries = data.split(|&b| b == 0).take_while(|e| !e.is_empty());
        let entries: Vec<_> = entries.map(<[u8]>::to_vec).collect();
        if let Some(entry) = entries.iter().find(|entry| {
            let (name, value) = split(entry);
            name.is_empty() && !value.is_empty()
        }) {
            bail!(
                "the entry \"{}\" has no name, so U-Boot discards the whole environment",
                entry.escape_ascii()
            );
        }
        Ok(Self { entries })
    }

    #[cfg(any(test, feature = "properties"))]
    pub fn from_text<T: AsRef<[u8]> + ?Sized>(text: &T) -> Result<Self> {
        Ok(EnvText::parse(text.as_ref())?.to_env())
    }

    /// Returns the data area of a copy, without padding.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut data = self.entries.join(&0);
        data.extend([0, 0]);
        data
    }

    /// Returns the variables that U-Boot would have after the import. If a name occurs more than
    /// once, its last entry counts, and an empty value deletes the variable.
    pub fn variables(&self) -> BTreeMap<&[u8], &[u8]> {
        let mut variables = BTreeMap::new();
        for (name, value) in self.entries.iter().map(|entry| split(entry)) {
            variables.insert(name, value);
        }
        variables.retain(|name, value| !value.is_empty() && !name.starts_with(b"#"));
        variables
    }

    /// Returns the lines that libubootenv's `fw_printenv` would print. Unlike U-Boot, that tool
    /// keeps empty values and the blanks before a name, and hides `.flags`.
    pub fn listing(&self) -> Vec<&[u8]> {
        let mut lines = BTreeMap::new();
        for entry in &self.entries {
            if let Some(equals) = entry.iter().position(|&byte| byte == b'=') {
                lines.insert(&entry[..equals], &entry[..]);
            }
        }
        lines.retain(|name, _| !matches!(*name, b"" | b".flags"));
        lines.into_values().collect()
    }

    /// Returns the value of the variable `name`, or `None` if it is unset or empty.
    pub fn get(&self, name: &str) -> Option<&[u8]> {
        let mut entries = self.entries.iter().map(|entry| split(entry));
        let (_, value) = entries.rfind(|entry| entry.0 == name.as_bytes())?;
        (!value.is_empty()).then_some(value)
    }

    /// Sets the variable `name`, or removes it if `value` is empty. Setting the value that it has
    /// already changes no byte. Fails if the name is invalid or the value holds a NUL byte.
    pub fn set(&mut self, name: &str, value: impl AsRef<[u8]>) -> Result<()> {
        let value = value.as_ref();
        check_assignment(name, value)?;
        if self.get(name).unwrap_or_default() != value {
            self.entries.retain(|e| split(e).0 != name.as_bytes());
            if !value.is_empty() {
                self.entries.push([name.as_bytes(), b"=", value].concat());
            }
        }
        Ok(())
    }
}

/// A variable's name and value.
pub type Assignment = (String, Vec<u8>);

/// Splits `NAME=VALUE`, and checks that both parts can be stored.
pub fn assignment(text: &[u8]) -> Result<Assignment> {
    let equals = text.iter().position(|&byte| byte == b'=');
    let equals = equals.context("expected NAME=VALUE")?;
    let name = str::from_utf8(&text[..equals]).context("the name is not UTF-8")?;
    let value = &text[equals + 1..];
    check_assignment(name, value)?;
    Ok((name.into(), value.into()))
}

/// Parses the format that `mkenvimage` reads: `name=value` lines, `#` comments, and a backslash to
/// continue a value on the next line. As in `mkenvimage`, a continued value goes on past empty
/// lines and comments. Unlike `mkenvimage`, this drops indentation, which would hide a name from
/// `fw_printenv`.
fn assignments(text: &[u8]) -> Result<Vec<Assignment>> {
    let mut assignments = Vec::new();
    let lines = (1..).zip(text.split_inclusive(|&byte| byte == b'\n'));
    let mut lines = lines.filter(|(_, line)| !b"#\n".contains(&line[0]));
    while let Some((number, line)) = lines.next() {
        let (mut entry, mut line) = (Vec::new(), line.trim_ascii_start());
        if line.is_empty() || line.starts_with(b"#") {
            continue;
        }
        while let Some(start) = line.strip_suffix(b"\\\n") {
            entry.extend([start, b"\n"].concat());
            line = lines.next().unwrap_or_default().1;
        }
        entry.extend(line.strip_suffix(b"\n").unwrap_or(line));
        let (name, value) = assignment(&entry).with_context(|| format!("line {number}"))?;
        ensure!(
            !name.contains(char::is_whitespace),
            "line {number}: expected NAME=VALUE, with no blank before the ="
        );
        ensure!(
            assignments.len() < MAX_ASSIGNMENTS,
            "it has over {MAX_ASSIGNMENTS} variables"
        );
        assignments.push((name, value));
    }
    Ok(assignments)
}

/// A parsed text file of variables, in the format that `mkenvimage` reads.
pub struct EnvText {
    pub assignments: Vec<Assignment>,
    /// Whether the text stops before the end of its last line, which suggests a truncated file.
    pub ends_in_mid_line: bool,
}

impl EnvText {
    pub fn parse(text: &[u8]) -> Result<Self> {
        let last = text
            .rsplit(|&byte| byte == b'\n')
            .next()
            .unwrap_or_default();
        Ok(Self {
            assignments: assignments(text)?,
            ends_in_mid_line: !last.trim_ascii().is_empty() || text.ends_with(b"\\\n"),
        })
    }

    /// Returns the environment that `mkenvimage` would make of the file. Duplicates and empty
    /// values are kept, in their order.
    pub fn to_env(&self) -> Env {
        let entry = |(name, value): &Assignment| [name.as_bytes(), b"=", value].concat();
        let entries = self.assignments.iter().map(entry).collect();
        Env { entries }
    }
}

fn check_assignment(name: &str, value: &[u8]) -> Result<()> {
    check_variable_name(name)?;
    ensure!(!value.contains(&0), "the value of {name} holds a NUL byte");
    Ok(())
}

/// Splits an entry into its name and value. Like U-Boot, this skips blanks before the name, and
/// reads a bare name as `name=`.
fn split(entry: &[u8]) -> (&[u8], &[u8]) {
    let blanks = entry.iter().take_while(|b| b" \t".contains(b)).count();
    let mut parts = entry[blanks..].splitn(2, |&b| b == b'=');
    let name = parts.next().unwrap_or_default();
    (name, parts.next().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_duplicate_wins_and_an_empty_one_deletes() {
        let env = Env::parse(b"a=1\0b=2\0 a=3\0b=\0#c=4\0\0left=over\0").unwrap();
        assert_eq!(env.variables(), [(&b"a"[..], &b"3"[..])].into());
        assert_eq!((env.get("a"), env.get("b")), (Some(&b"3"[..]), None));
    }

    #[test]
    fn setting_drops_duplicates_and_keeps_the_rest_byte_for_byte() {
        let mut env = Env::parse(b"a=1\0odd=\xff\\\\\n\0a=2\0odd=x\0\0").unwrap();
        env.set("a", "3").unwrap();
        assert_eq!(env.to_bytes(), b"odd=\xff\\\\\n\0odd=x\0a=3\0\0");
    }

    #[test]
    fn what_u_boot_would_misread_is_refused() {
        assert!(Env::parse(b"a=1\0=x\0\0").is_err());
        for name in ["", "a=b", " a", "#a"] {
            assert!(Env::default().set(name, "1").is_err(), "{name:?}");
        }
    }
}
