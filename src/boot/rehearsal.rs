//! Playing through `altbootcmd` without U-Boot, to see which slot it would boot.
//!
//! Only what decides about the slot is modelled: `run`, `setenv`, assignments, `test` for
//! equality, and the shell's branches. The result of any other command is guessed.

use std::collections::BTreeSet;
use std::ops::ControlFlow::{self, Break, Continue};

use super::{hush, script};
use crate::uboot::Env;

/// These bound the search. The shipped script needs a few hundred commands.
const DEEPEST: usize = 32;
const MOST_COMMANDS: usize = 100_000;

/// A variable's value, or `None` if only the real U-Boot would know it.
type Value = Option<String>;

/// Where the script is in one `if` or loop. The body of a loop runs once, or not at all.
#[derive(Clone, Copy, PartialEq)]
enum Branch {
    InCondition,
    Taken,
    NotYetTaken,
    Over,
}

/// Whether some run of `altbootcmd` that starts on the slot `from` goes on to boot the slot `to`.
pub fn can_switch(env: &Env, slot_variable: &str, from: &str, to: &str) -> bool {
    let mut rehearsal = Rehearsal {
        env,
        slot_variable,
        ordinary_boot: hush::reached(env, "bootcmd", "altbootcmd"),
        values: Vec::new(),
        saved_slot: None,
        status: None,
        guesses: Vec::new(),
        guesses_used: 0,
        commands: 0,
    };
    while rehearsal.commands < MOST_COMMANDS {
        rehearsal.values = vec![(slot_variable.into(), Some(from.into()))];
        (rehearsal.saved_slot, rehearsal.guesses_used) = (Some(from.into()), 0);
        if let Break(slot) = rehearsal.run("altbootcmd", 0)
            && slot.is_none_or(|slot| slot == to)
        {
            return true;
        }
        // The next run repeats this one up to its last guess of success, and guesses a failure.
        let Some(last) = rehearsal.guesses.iter().rposition(|&guess| guess) else {
            break;
        };
        rehearsal.guesses.truncate(last);
        rehearsal.guesses.push(false);
    }
    false
}

struct Rehearsal<'a> {
    env: &'a Env,
    slot_variable: &'a str,
    /// The variables that `bootcmd` runs.
    ordinary_boot: BTreeSet<String>,
    /// What this run has assigned, in that order.
    values: Vec<(String, Value)>,
    /// The slot that a reset would find in the stored environment.
    saved_slot: Value,
    /// Whether the last command has succeeded, if that is known.
    status: Option<bool>,
    guesses: Vec<bool>,
    guesses_used: usize,
    commands: usize,
}

impl Rehearsal<'_> {
    /// Breaks with the slot that boots, once a boot begins.
    fn run(&mut self, name: &str, depth: usize) -> ControlFlow<Value> {
        if self.begins_ordinary_boot(name) {
            return Break(self.value(self.slot_variable));
        }
        if depth > DEEPEST || self.commands > MOST_COMMANDS {
            return Continue(());
        }
        let mut branches = Vec::new();
        for command in hush::commands(self.env, name) {
            self.commands += 1;
            let words = hush::without_keywords(&command);
            let keywords = &command[..command.len() - words.len()];
            if self.is_reached(keywords, &mut branches) && !words.is_empty() {
                self.execute(&words, depth)?;
                if keywords.iter().any(|it| it == "!" || it == "until") {
                    self.status = self.status.map(|status| !status);
                }
            }
        }
        Continue(())
    }

    /// Follows the `keywords` before a command, and returns whether that command runs.
    fn is_reached(&mut self, keywords: &[String], branches: &mut Vec<Branch>) -> bool {
        use Branch::*;
        let runs =
            |branches: &[Branch]| matches!(branches.last(), None | Some(InCondition | Taken));
        for keyword in keywords {
            match (keyword.as_str(), runs(branches), branches.last_mut()) {
                ("if" | "for" | "while" | "until", true, _) => branches.push(InCondition),
                ("if" | "for" | "while" | "until", false, _) => branches.push(Over),
                ("then" | "do", _, Some(branch @ InCondition)) => {
                    *branch = if self.has_succeeded() {
                        Taken
                    } else {
                        NotYetTaken
                    }
                }
                ("elif" | "else", _, Some(branch @ Taken)) => *branch = Over,
                ("elif", _, Some(branch @ NotYetTaken)) => *branch = InCondition,
                ("else", _, Some(branch @ NotYetTaken)) => *branch = Taken,
                ("fi" | "done", ..) => _ = branches.pop(),
                ("&&", true, _) if !self.has_succeeded() => return false,
                ("||", true, _) if self.has_succeeded() => return false,
                _ => {}
            }
        }
        runs(branches)
    }

    fn has_succeeded(&mut self) -> bool {
        if self.status.is_none() {
            if self.guesses_used == self.guesses.len() {
                self.guesses.push(true);
            }
            self.status = Some(self.guesses[self.guesses_used]);
            self.guesses_used += 1;
        }
        self.status == Some(true)
    }

    fn execute(&mut self, words: &[&str], depth: usize) -> ControlFlow<Value> {
        self.status = None;
        match words {
            ["run", names @ ..] => {
                for name in names {
                    let name = self.expand(name).unwrap_or_default();
                    self.run(&name, depth + 1)?;
                }
            }
            ["setenv", .., name, value] | ["env", "set", .., name, value] => {
                self.assign(name, value)
            }
            ["test", left, operator @ ("=" | "!="), right] => {
                let both = self.expand(left).zip(self.expand(right));
                self.status = both.map(|(left, right)| (left == right) == (*operator == "="));
            }
            ["saveenv"] | ["env", "save"] | [_, "write" | "update", ..] => {
                self.saved_slot = self.value(self.slot_variable)
            }
            ["reset", ..] => return Break(self.saved_slot.clone()),
            [program, ..] if starts_kernel(program) => {
                return Break(self.value(self.slot_variable));
            }
            [assignment] if assignment.contains('=') => {
                // The shell's own variables do not change the environment's.
                let pair = assignment.split_once('=');
                if let Some((name, value)) = pair.filter(|it| it.0 != self.slot_variable) {
                    self.assign(name, value);
                }
            }
            // Any other command may set a variable that it names, as `setexpr` and `for` do.
            _ => {
                let names = words.iter().filter(|word| **word != self.slot_variable);
                self.values.extend(names.map(|it| (it.to_string(), None)));
            }
        }
        Continue(())
    }

    fn assign(&mut self, name: &str, value: &str) {
        let source = value
            .strip_prefix('$')
            .map(|it| it.trim_matches(['{', '}']));
        let is_set_nowhere = source.is_some_and(|source| {
            self.env.get(source).is_none()
                && self.values.iter().all(|it| it.0 != source)
                && !script::is_elsewhere(self.env)
        });
        let value = self.expand(if is_set_nowhere { "" } else { value });
        self.values.push((name.into(), value));
    }

    /// Only what this run has assigned is known. A stored value may change before the fallback.
    fn value(&self, name: &str) -> Value {
        self.values.iter().rfind(|it| it.0 == name)?.1.clone()
    }

    fn expand(&self, word: &str) -> Value {
        let mut parts = word.split('$');
        let mut text = parts.next()?.to_owned();
        for part in parts {
            let (name, rest) = match part.strip_prefix('{') {
                Some(braced) => braced.split_once('}')?,
                None => (part, ""),
            };
            text += &(self.value(name)? + rest);
        }
        // A script that keeps doubling a value must not fill the memory.
        (text.len() < 256).then_some(text)
    }

    /// Whether running `name` starts the usual boot, where the rehearsal ends. That boot may change
    /// the slot after a load error, but not for an image that loads and then fails.
    fn begins_ordinary_boot(&self, name: &str) -> bool {
        let has_start = |name: &String| {
            let is_start = |command: &Vec<String>| {
                let program = hush::without_keywords(command).first().copied();
                program.is_some_and(starts_kernel)
            };
            hush::commands(self.env, name).iter().any(is_start)
        };
        ["bootcmd", "ab_boot"].contains(&name)
            || self.ordinary_boot.contains(name)
                && hush::reached(self.env, name, "altbootcmd")
                    .iter()
                    .any(has_start)
    }
}

/// `source` counts, since a `boot.scr` usually does not return.
fn starts_kernel(program: &str) -> bool {
    const PROGRAMS: &str = "boot bootd bootm booti bootz bootefi bootflow sysboot source";
    PROGRAMS.split(' ').any(|known| known == program)
}
