//! Finds out why the kernel would not start a program. The kernel's own errors are misleading. For
//! example, it says that a script with Windows line ends "does not exist".

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::fs::{Access, access};

const ELF: &[u8] = b"\x7fELF";

/// The ELF machine numbers that each architecture can run: its own, and that of its 32-bit variant.
const MACHINES: [(&str, [u8; 2]); 2] = [("aarch64", [183, 40]), ("x86_64", [62, 3])];

/// The reason why a file cannot be started as a program.
pub struct StartProblem {
    /// What is wrong with the file, in words that call the file "it".
    pub cause: String,
    /// What a person can do to correct the file.
    pub fix: &'static str,
}

fn problem(cause: impl Into<String>, fix: &'static str) -> Option<StartProblem> {
    let cause = cause.into();
    Some(StartProblem { cause, fix })
}

/// Whether a shell would find a program of this `name` on the `PATH`. An absolute path is checked
/// as it is.
pub fn is_on_path(name: &str) -> bool {
    let search = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&search).any(|folder| {
        let file = folder.join(name).metadata();
        file.is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    })
}

/// Returns why the file at `path` cannot be started, if it finds a reason. This only reads the
/// start of the file, and does not run it.
pub fn start_problem(path: &Path) -> Option<StartProblem> {
    if path.is_dir() {
        return problem(
            "it is a folder",
            "move its hooks out of it, or start its name with a dot",
        );
    }
    if !path.is_file() {
        return problem(
            "it is neither a file nor a link to one",
            "replace or remove it",
        );
    }
    if access(path, Access::EXEC_OK).is_err() {
        return problem(
            "it may not be executed",
            "`chmod +x` it, and check that its file system is not mounted noexec",
        );
    }
    let mut start = Vec::new();
    let file = File::open(path).ok()?;
    file.take(4096).read_to_end(&mut start).ok()?;
    match &start[..] {
        [b'#', b'!', rest @ ..] => script_problem(&String::from_utf8_lossy(rest)),
        [0xef, 0xbb, 0xbf, ..] | [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => problem(
            "it starts with a byte order mark",
            "save it as UTF-8 without one",
        ),
        _ if start.starts_with(ELF) => binary_problem(&start),
        _ => problem("it does not start with #!", "make its first line #!/bin/sh"),
    }
}

/// Checks the first line of a script. `text` is what follows the `#!`.
fn script_problem(text: &str) -> Option<StartProblem> {
    let line = text.split('\n').next()?;
    if line.contains('\r') {
        return problem(
            "its lines end in a carriage return (CRLF), as on Windows",
            "convert it with `dos2unix`",
        );
    }
    let missing = match line.split_whitespace().collect::<Vec<_>>()[..] {
        [] => return problem("its #! line is empty", "make that line #!/bin/sh"),
        [interpreter, ..] if !Path::new(interpreter).is_file() => interpreter,
        [env, name] if env.ends_with("/env") && !name.starts_with('-') && !is_on_path(name) => name,
        _ => return None,
    };
    problem(
        format!("its interpreter {missing} is missing"),
        "name an interpreter that the image has, such as /bin/sh",
    )
}

fn binary_problem(start: &[u8]) -> Option<StartProblem> {
    const FIX: &str = "build it with this image's toolchain";
    let (arch, machine) = (std::env::consts::ARCH, start.get(18)?);
    let is_foreign = |(name, own): &(&str, [u8; 2])| *name == arch && !own.contains(machine);
    if MACHINES.iter().any(is_foreign) {
        return problem(format!("it is not built for {arch}"), FIX);
    }
    // The loader's path is the first text after the headers.
    let mut texts = start.split(|&byte| byte == 0).map(String::from_utf8_lossy);
    let loader = texts.find(|text| text.starts_with("/lib") && text.contains("/ld-"))?;
    match Path::new(&*loader).exists() {
        true => None,
        false => problem(format!("its loader {loader} is missing"), FIX),
    }
}
