//! Parses commands of hush, U-Boot's shell, far enough to tell what a variable would run.

use std::collections::BTreeSet;

use crate::uboot::Env;

/// Splits the value of the variable `name` into commands, and each command into words without
/// quotes. A command keeps the keyword or the operator before it, such as `then` or `&&`.
pub fn commands(env: &Env, name: &str) -> Vec<Vec<String>> {
    let value = String::from_utf8_lossy(env.get(name).unwrap_or_default());
    let words = |command: &str| {
        let words = command.split_whitespace();
        words
            .map(|word| word.replace(['"', '\'', '\\'], ""))
            .collect()
    };
    let value = value.replace("&&", "; && ").replace("||", "; || ");
    value.split([';', '\n']).map(words).collect()
}

/// Returns the words of a command without the keywords and operators before the program's name.
pub fn without_keywords(command: &[String]) -> Vec<&str> {
    const KEYWORDS: &str = "if then elif else fi for while until do done ! && ||";
    let is_keyword = |word: &&str| KEYWORDS.split(' ').any(|keyword| keyword == *word);
    command
        .iter()
        .map(String::as_str)
        .skip_while(is_keyword)
        .collect()
}

/// Returns `start` and all variables that it would `run`, directly or through others, but not
/// through `except`. A name that contains a `$` is only known at boot, and so is left out.
pub fn reachable(env: &Env, start: &str, except: &str) -> BTreeSet<String> {
    let (mut names, mut unread) = (BTreeSet::new(), vec![start.to_owned()]);
    while let Some(name) = unread.pop() {
        if name == except || name.contains('$') || !names.insert(name.clone()) {
            continue;
        }
        for command in commands(env, &name) {
            if let ["run", more @ ..] = &without_keywords(&command)[..] {
                unread.extend(more.iter().map(|name| name.to_string()));
            }
        }
    }
    names
}
