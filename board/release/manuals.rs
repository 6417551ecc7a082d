//! `manuals DIR DATE` writes the manual pages and the shell completions under DIR, which is the
//! `usr/share` of a release. Both are generated from the same definitions as `slotup --help`.

use std::fs;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, bail};
use clap::Command;
use clap_complete::Shell;
use clap_mangen::Man;

const COMPLETIONS: [(Shell, &str); 3] = [
    (Shell::Bash, "bash-completion/completions/slotup"),
    (Shell::Fish, "fish/vendor_completions.d/slotup.fish"),
    (Shell::Zsh, "zsh/vendor-completions/_slotup"),
];

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [share, date] = &arguments[..] else {
        bail!("usage: manuals DIR DATE");
    };
    let share = Path::new(share);
    for (shell, path) in COMPLETIONS {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut slotup::command(), "slotup", &mut script);
        write(&share.join(path), &script)?;
    }
    let mut command = slotup::command().disable_help_subcommand(true);
    command.build();
    write_pages(&command, &share.join("man/man1"), date)
}

fn write_pages(command: &Command, folder: &Path, date: &str) -> Result<()> {
    let name = command.get_display_name().unwrap_or("slotup");
    let man = Man::new(command.clone())
        .title(name.to_uppercase())
        .date(date)
        .source(concat!("slotup ", env!("CARGO_PKG_VERSION")))
        .manual("slotup");
    let mut page = Vec::new();
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    man.render_description_section(&mut page)?;
    man.render_options_section(&mut page)?;
    if command.has_subcommands() {
        man.render_subcommands_section(&mut page)?;
    }
    // `.nf` turns off line filling, so that the examples keep their line breaks.
    if let Some(notes) = command.get_after_help() {
        let notes = notes.to_string().replace('\\', "\\e").replace('-', "\\-");
        writeln!(page, ".SH NOTES\n.nf\n{notes}\n.fi")?;
    }
    writeln!(
        page,
        ".SH SEE ALSO\nThe manual in /usr/share/doc/slotup/docs"
    )?;

    // mandoc warns of the blanks that clap_mangen leaves at the ends of lines.
    let page = String::from_utf8(page)?;
    let page: String = page
        .lines()
        .flat_map(|line| [line.trim_end(), "\n"])
        .collect();
    write(&folder.join(man.get_filename()), page.as_bytes())?;
    let mut below = command.get_subcommands();
    below.try_for_each(|command| write_pages(command, folder, date))
}

fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    fs::create_dir_all(path.with_file_name(""))
        .and_then(|()| fs::write(path, bytes))
        .with_context(|| format!("cannot write {}", path.display()))
}
