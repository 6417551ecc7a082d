//! Formats text from outside slotup so that it cannot control a terminal or reveal a secret.

use serde_json::Value;

/// The width at which output is wrapped, which is that of a serial console.
pub const COLUMNS: usize = 80;

/// Returns `label` followed by `text`, which is made [`loggable`] and wrapped so that it stands in
/// a column to the right of the label.
pub fn paragraph(label: &str, text: &str) -> String {
    wrap(&loggable(text), label, &" ".repeat(label.len())) + "\n"
}

/// Breaks a line between words. A word longer than a line, such as a URL, stays whole.
pub fn wrap(line: &str, first_indent: &str, indent: &str) -> String {
    let options = textwrap::Options::new(COLUMNS)
        .initial_indent(first_indent)
        .subsequent_indent(indent)
        .word_splitter(textwrap::WordSplitter::NoHyphenation)
        .break_words(false);
    textwrap::fill(line, options)
}

/// Returns `text` as one line of printable ASCII. Every other character is escaped, so that the
/// text can neither control a terminal nor forge a log line.
pub fn printable(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            ' '..='~' => line.push(c),
            _ => line.extend(c.escape_default()),
        }
    }
    line
}

/// Returns indented JSON, which is valid YAML too. It also escapes what JSON would leave raw: the
/// C1 controls, the line separators and the marks that reverse text.
pub fn json(value: &Value) -> String {
    let mut text = String::new();
    for c in format!("{value:#}").chars() {
        match c {
            '\x7f'..='\u{ffff}' if !c.is_alphanumeric() => text += &format!("\\u{:04x}", c as u32),
            _ => text.push(c),
        }
    }
    text
}

/// Returns `text` as [`printable`] does, and also removes the credentials and the query of every
/// URL in it, whoever has quoted that URL.
pub fn loggable(text: &str) -> String {
    loggable_words(text).collect()
}

/// Returns `text` trimmed, made [`loggable`], and cut to at most `max` characters. A text that was
/// cut ends in `...`.
pub fn excerpt(text: &str, max: usize) -> String {
    let mut line = String::new();
    for word in loggable_words(text.trim()) {
        line += &word;
        if line.len() > max {
            line.truncate(max - 3);
            return line + "...";
        }
    }
    line
}

/// Returns the words of `text`, each made safe to log. Every word but the first starts with the
/// space that came before it.
fn loggable_words(text: &str) -> impl Iterator<Item = String> {
    text.split(' ').enumerate().map(|(index, word)| {
        let blank = if index > 0 { " " } else { "" };
        let has_query = word
            .split_once('?')
            .is_some_and(|(path, query)| path.contains('/') && query.contains('='));
        let shown = match scheme_length(word) > 0 || has_login(word) || has_query {
            true => printable(&redact(word)),
            false => printable(word),
        };
        blank.to_owned() + &shown
    })
}

/// Returns `url` without its credentials and its query, even if the URL is malformed.
pub fn redact(url: &str) -> String {
    let (scheme, rest) = url.split_at(scheme_length(url));
    let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
    // A password with an unescaped `/`, `?` or `#` ends the authority early, and then
    // looks like a port that is not a number.
    let port = authority
        .rsplit(['@', ']'])
        .next()
        .and_then(|host| host.split_once(':'));
    let is_cut = port.is_some_and(|(_, port)| port.parse::<u16>().is_err());
    let is_all_login = is_cut || scheme.is_empty() && has_login(rest);
    let host = if is_all_login { rest } else { authority }
        .rfind('@')
        .map_or(0, |at| at + 1);
    format!(
        "{scheme}{}",
        rest[host..].split(['?', '#']).next().unwrap_or_default()
    )
}

/// Returns the length of a URL's scheme with its `://`, even if that is mistyped. Returns 0 if
/// `word` is not a URL.
fn scheme_length(word: &str) -> usize {
    let lower = word.to_ascii_lowercase();
    let mistyped =
        ["http:", "https:", "oci:", "http//", "https//"].map(|it| Some(lower.find(it)? + it.len()));
    let ends = mistyped
        .into_iter()
        .chain([word.find("://").map(|at| at + 1)]);
    let after_slashes =
        |end: usize| word.len() - word[end..].trim_start_matches(['/', '\\', ':']).len();
    ends.flatten().min().map_or(0, after_slashes)
}

/// Whether a word with no scheme contains `USER:PASSWORD@`. A container image's `TAG@sha256:` does
/// not count, and neither does a part of a path, such as `/dev/disk/by-path/soc:bus@0`.
fn has_login(word: &str) -> bool {
    let is_path = word.starts_with('/') && !word.starts_with("//");
    let parts = word.rsplit_once('@').filter(|_| !is_path);
    parts.is_some_and(|(login, host)| login.contains(':') && !host.starts_with("sha256:"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_and_newlines_become_text() {
        assert_eq!(printable("a\x1b[2J\n\u{e9}"), r"a\u{1b}[2J\n\u{e9}");
        assert_eq!(excerpt("\u{e9}\u{e9}", 8), r"\u{e9...");
        assert_eq!(
            json(&"\u{9b}2J\u{202e}\u{e9}".into()),
            "\"\\u009b2J\\u202e\u{e9}\""
        );
    }

    #[test]
    fn wrapping_breaks_only_between_words() {
        let url = format!("https://host/{}", "a-b/".repeat(30));
        let line = "slot b was armed ".repeat(20) + &url;
        let wrapped = paragraph("label ", &line);
        let fits = |line: &str| line.len() <= COLUMNS || line.trim() == url;
        assert!(wrapped.lines().all(fits));
        assert!(
            wrapped
                .split_whitespace()
                .skip(1)
                .eq(line.split_whitespace())
        );
    }

    #[test]
    fn a_mistyped_url_loses_its_secrets_too() {
        for start in [
            "http:/", "HTTPS:", "http//", "http:///", r"http:\\", "htp:/", "//", "",
        ] {
            let shown = loggable(&format!("cannot read {start}me:hush@host/i?key=hush now"));
            assert!(
                !shown.contains("hush") && shown.ends_with("host/i now"),
                "{shown}"
            );
        }
        assert_eq!(
            loggable("htp:/host/i?key=hush host/i?key=hush"),
            "htp:/host/i host/i"
        );
        let image = "pull pause:3.10@sha256:12 as root@host to /dev/disk/by-path/soc:bus@0";
        assert_eq!(loggable(image), image);
    }
}
