//! Records the real binary's writes and flushes with strace.

use super::medium::{Operation, Part};
use crate::rig::Board;

/// Runs slotup under strace, which gets these extra `options`. Returns the system calls on these
/// `parts`, one on each line.
pub fn traced(board: &Board, parts: &[Part], options: &[&str], arguments: &[&str]) -> String {
    let (trace, paths) = (
        board.path("trace"),
        parts.iter().map(|part| board.path(part.file())),
    );
    let paths: Vec<_> = paths.map(|path| format!("--trace-path={path}")).collect();
    // strace and slotup are kept on the current core. In a virtual machine, that makes a traced
    // call ten times as fast.
    let stat = std::fs::read_to_string("/proc/thread-self/stat").unwrap();
    let core = stat
        .rsplit_once(") ")
        .unwrap()
        .1
        .split(' ')
        .nth(36)
        .unwrap();
    // With a status filter, the lines of several threads are not interleaved.
    let mut strace = vec![
        "taskset",
        "-c",
        core,
        "strace",
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-y",
        "-e",
        "status=successful,failed",
        "-o",
        &trace,
    ];
    strace.extend(
        paths
            .iter()
            .map(String::as_str)
            .chain(options.iter().copied()),
    );
    let outcome = board.under(&strace, arguments);
    assert!(!outcome.stderr.contains("panicked"), "{}", outcome.stderr);
    String::from_utf8(board.read("trace")).unwrap()
}

/// Runs slotup, and returns its writes and flushes. Only writes by `pwrite64` are seen. If slotup
/// wrote by another call, `life::record` would notice that the replayed disk differs.
pub fn record(board: &Board, options: &[&str], arguments: &[&str]) -> Vec<Operation> {
    let options = [
        &["-x", "-s1000000", "-e", "trace=pwrite64,fsync,fdatasync"],
        options,
    ]
    .concat();
    let trace = traced(board, &Part::ALL, &options, arguments);
    trace.lines().filter_map(operation).collect()
}

/// Parses a line of the trace, such as `12 pwrite64(3</env>, "\x01\x02", 2, 0) = 2`.
fn operation(line: &str) -> Option<Operation> {
    let (call, result) = line.rsplit_once(" = ")?;
    let (start, rest) = call.split_once('>')?;
    let part = Part::ALL
        .into_iter()
        .find(|part| start.ends_with(part.file()))?;
    let length: usize = result.parse().ok()?;
    if !start.contains("pwrite64") {
        return Some(Operation::Flush(part));
    }
    let (text, numbers) = rest.split_once('"')?.1.rsplit_once('"')?;
    let offset = numbers.trim_end().strip_suffix(')')?.rsplit(' ').next()?;
    let digits = text.as_bytes();
    let digit = |at: usize| (digits[at] & 15) + 9 * (digits[at] >> 6);
    let bytes = (0..length).map(|number| digit(4 * number + 2) << 4 | digit(4 * number + 3));
    Some(Operation::Write(
        part,
        offset.parse().ok()?,
        bytes.collect(),
    ))
}
