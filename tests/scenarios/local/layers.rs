//! The source keeps to the layers that docs/design.md lists.

use std::fs;
use std::path::{Path, PathBuf};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// From the top down.
fn layers() -> Vec<&'static str> {
    let manual = include_str!("../../../docs/design.md");
    let section = manual
        .split("## ")
        .find(|section| section.starts_with("Layers"))
        .unwrap();
    let cells = section
        .lines()
        .filter_map(|row| row.strip_prefix("| `")?.split_once("` |"));
    cells.flat_map(|(names, _)| names.split("`, `")).collect()
}

fn files(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries
            .flat_map(|entry| files(&entry.unwrap().path()))
            .collect(),
        Err(_) => vec![path.into()],
    }
}

/// Each file's module, path and code.
fn sources() -> Vec<(String, PathBuf, String)> {
    let top = Path::new(ROOT).join("src");
    let is_rust = |path: &PathBuf| path.extension().is_some_and(|kind| kind == "rs");
    let source = |path: PathBuf| {
        let first = path.strip_prefix(&top).unwrap().iter().next().unwrap();
        let module = first.to_str().unwrap().trim_end_matches(".rs").to_owned();
        let text = fs::read_to_string(&path).unwrap();
        let code = text
            .lines()
            .filter(|line| !line.trim_start().starts_with("//"));
        (module, path, code.collect::<Vec<_>>().join("\n"))
    };
    let mut all: Vec<_> = files(&top)
        .into_iter()
        .filter(is_rust)
        .map(source)
        .collect();
    all.retain(|(module, ..)| !["lib", "main", "properties"].contains(&module.as_str()));
    all
}

/// The modules that `code` names, by `crate::a` or `crate::{a, b::c}`.
fn imports(code: &str) -> Vec<&str> {
    let paths = code
        .split("crate::")
        .skip(1)
        .flat_map(|rest| match rest.strip_prefix('{') {
            Some(group) => group.split(';').next().unwrap().split(',').collect(),
            None => vec![rest],
        });
    let is_end = |c: char| !c.is_alphanumeric() && c != '_';
    paths
        .filter_map(|path| path.trim_start().split(is_end).next())
        .collect()
}

#[test]
fn imports_run_down_the_layers_and_so_never_in_a_circle() {
    let layers = layers();
    let mut downward = 0;
    for (module, path, code) in sources() {
        let own = layers.iter().position(|layer| *layer == module);
        let own = own.unwrap_or_else(|| panic!("{module} has no layer"));
        for import in imports(&code) {
            assert!(
                !layers[..own].contains(&import),
                "{} imports {import}",
                path.display()
            );
            downward += usize::from(layers[own + 1..].contains(&import));
        }
        let depth =
            path.strip_prefix(ROOT).unwrap().iter().count() - usize::from(path.ends_with("mod.rs"));
        let outside_tests = code.split("#[cfg(test)]\nmod tests").next().unwrap();
        let way_out = "super::".repeat(depth - 1);
        assert!(
            !outside_tests.contains(&way_out),
            "{} leaves its module by super",
            path.display()
        );
    }
    assert!(downward > 100, "only {downward} imports were seen");
}

#[test]
fn the_pure_modules_do_no_io_and_images_know_no_http() {
    let io = [
        "std::fs",
        "std::io",
        "std::process",
        "std::thread",
        "Instant",
        "clock::",
        "Client",
        "wait::",
        "use log",
    ];
    for (module, path, code) in sources() {
        let forbidden: &[&str] = match module.as_str() {
            "rollout" | "boot" | "release" => &io,
            "image" => &["ureq", "crate::net", "Url"],
            _ => &[],
        };
        for word in forbidden {
            assert!(!code.contains(word), "{} has {word}", path.display());
        }
    }
}
