//! Interprets `altbootcmd` without U-Boot, to find out which slot it would boot.
//!
//! Only the commands that decide the slot are modelled: `run`, `setenv`, assignments, `test` for
//! equality, and the shell's branches. Where the result of any other command matters, it is
//! guessed, and the script is run again for each combination of guesses.

use std::collections::BTreeSet;
use std::ops::ControlFlow::{self, Break, Continue};

use super::{hush, script};
use crate::uboot::Env;

/// The deepest nesting of `run` commands that is followed.
const MAX_DEPTH: usize = 32;
/// The number of commands, over all runs, after which the search gives up. The script in
/// board/common/boot.env needs a few hundred.
const MAX_COMMANDS: usize = 100_000;

/// A variable's value, or `None` if only the real U-Boot would know it.
type Value = Option<String>;

/// Where the script is in one `if` or loop. The body of a loop runs once, or not at all.
#[derive(Clone, Copy, PartialEq)]
enum Branch {
    /// The commands of the condition are running.
    InCondition,
    /// The commands of the chosen branch are running.
    Taken,
    /// No condition has been true so far, so commands are skipped until an `elif` or `else`.
    NotYetTaken,
    /// All remaining commands are skipped, because a branch has run or the whole `if` is skipped.
    Finished,
}

/// Whether some run of `altbootcmd` that starts on the slot `from` goes on to boot the slot `to`. A
/// run that boots a slot which only the real U-Boot would know also counts.
pub fn can_switch(env: &Env, slot_variable: &str, from: &str, to: &str) -> bool {
    let mut interpreter = Interpreter {
        env,
        slot_variable,
        ordinary_boot: hush::reachable(env, "bootcmd", "altbootcmd"),
        values: Vec::new(),
        saved_slot: None,
        status: None,
        guesses: Vec::new(),
        guesses_used: 0,
        commands: 0,
    };
    while interpreter.commands < MAX_COMMANDS {
        interpreter.values = vec![(slot_variable.into(), Some(from.into()))];
        (interpreter.saved_slot, interpreter.guesses_used) = (Some(from.into()), 0);
        if let Break(slot) = interpreter.run("altbootcmd", 0)
            && slot.is_none_or(|slot| slot == to)
        {
            return true;
        }
        // The next run repeats this one up to its last guess of success, and guesses a failure.
        let Some(last) = interpreter.guesses.iter().rposition(|&guess| guess) else {
            break;
        };
        interpreter.guesses.truncate(last);
        interpreter.guesses.push(false);
    }
    false
}

/// The state of the search through the possible runs of `altbootcmd`.
struct Interpreter<'a> {
    env: &'a Env,
    slot_variable: &'a str,
    /// The variables that `bootcmd` runs.
    ordinary_boot: BTreeSet<String>,
    /// The variables that this run has assigned, with their values, in the order of assignment.
    values: Vec<(String, Value)>,
    /// The slot that a reset would find in the stored environment.
    saved_slot: Value,
    /// Whether the last command has succeeded, if that is known.
    status: Option<bool>,
    /// The results that this run assumes for commands whose result is not known, in their order.
    guesses: Vec<bool>,
    /// How many of the guesses this run has used so far.
    guesses_used: usize,
    /// How many commands all runs together have gone through.
    commands: usize,
}

impl Interpreter<'_> {
    /// Runs the commands in the variable `name`. If a boot begins, this breaks with the slot that
    /// is booted.
    fn run(&mut self, name: &str, depth: usize) -> ControlFlow<Value> {
        if self.begins_ordinary_boot(name) {
            return Break(self.value(self.slot_variable));
        }
        if depth > MAX_DEPTH || self.commands > MAX_COMMANDS {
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
                ("if" | "for" | "while" | "until", false, _) => branches.push(Finished),
                ("then" | "do", _, Some(branch @ InCondition)) => {
                    *branch = if self.has_succeeded() {
                        Taken
                    } else {
                        NotYetTaken
                    }
                }
                ("elif" | "else", _, Some(branch @ Taken)) => *branch = Finished,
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

    /// Whether the last command has succeeded. If that is not known, the next guess decides.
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

    /// Runs one command. If it boots or resets, this breaks with the slot that is booted.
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
                // An assignment without `setenv` sets a variable of the shell, so it cannot change
                // the slot variable in the environment.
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

    /// Sets the variable `name` for the rest of this run. A `value` that refers to a variable which
    /// is set nowhere counts as empty.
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

    /// Returns the value that this run has assigned to `name`. A value in the stored environment
    /// counts as unknown, because it may change before the fallback.
    fn value(&self, name: &str) -> Value {
        self.values.iter().rfind(|it| it.0 == name)?.1.clone()
    }

    /// Replaces each `$name` and `${name}` in `word`. The result is unknown if any of them is.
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

    /// Whether running `name` starts the ordinary boot, at which the interpreter stops. That boot
    /// may change the slot after a load error, but not for an image that loads and then fails.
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
                && hush::reachable(self.env, name, "altbootcmd")
                    .iter()
                    .any(has_start)
    }
}

/// Whether the command `program` starts a kernel. `source` counts as one that does, because a
/// `boot.scr` usually does not return.
fn starts_kernel(program: &str) -> bool {
    const PROGRAMS: &str = "boot bootd bootm booti bootz bootefi bootflow sysboot source";
    PROGRAMS.split(' ').any(|known| known == program)
}
