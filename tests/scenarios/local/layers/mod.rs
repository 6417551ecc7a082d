//! Tests that the source keeps to the layers that docs/design.md lists, and that its files have no
//! circular imports.

mod imports;

use std::fs;
use std::path::{Path, PathBuf};

use self::imports::{Imports, Segments};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// The modules that must do no I/O and read no clock, so that the models can drive them.
const PURE: [&str; 10] = [
    "boot",
    "health::pods",
    "health::soak",
    "health::verdict",
    "kubeadm::versions",
    "release",
    "rollout",
    "status::election",
    "status::progress",
    "status::summary",
];

/// Returns the top-level modules that docs/design.md lists, from the top layer down.
fn layers() -> Vec<&'static str> {
    let manual = include_str!("../../../../docs/design.md");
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

/// Returns each file's module, and its code without the comments and the unit tests.
fn sources() -> Vec<(Segments, String)> {
    let top = Path::new(ROOT).join("src");
    let is_rust = |path: &PathBuf| path.extension().is_some_and(|kind| kind == "rs");
    let source = |path: PathBuf| {
        let name = path.strip_prefix(&top).unwrap().with_extension("");
        let segments = name.iter().map(|segment| segment.to_str().unwrap());
        let module = segments.filter(|segment| !["mod", "lib"].contains(segment));
        let text = fs::read_to_string(&path).unwrap();
        let product = text.split("#[cfg(test)]\nmod tests").next().unwrap();
        let code = product
            .lines()
            .filter(|line| !line.trim_start().starts_with("//"));
        (
            module.map(String::from).collect(),
            code.collect::<Vec<_>>().join("\n"),
        )
    };
    let all = files(&top).into_iter().filter(is_rust);
    all.map(source).collect()
}

fn imports() -> Imports {
    let sources = sources();
    let modules = sources
        .iter()
        .map(|(module, code)| (module.clone(), &**code));
    let imports = imports::between(&modules.collect::<Vec<_>>());
    let count: usize = imports.values().map(|imported| imported.len()).sum();
    assert!(count > 500, "only {count} imports were seen");
    imports
}

#[test]
fn no_module_imports_from_a_higher_layer() {
    let layers = layers();
    let depth = |module: &Segments| match module.first().map(String::as_str) {
        // The crate's root and the entry points stand above all layers.
        None | Some("main" | "properties") => None,
        Some(name) => {
            let depth = layers.iter().position(|layer| *layer == name);
            Some(depth.unwrap_or_else(|| panic!("{name} has no layer in docs/design.md")))
        }
    };
    for (module, imported) in imports() {
        // Imports from the crate's root are skipped. The models import `sweep`, which the root
        // includes from the tests.
        for other in imported.iter().filter(|other| !other.is_empty()) {
            let (from, to) = (module.join("::"), other.join("::"));
            assert!(depth(&module) <= depth(other), "{from} imports {to}");
        }
    }
}

#[test]
fn no_files_import_each_other_directly_or_through_others() {
    let (mut imports, mut circles) = (imports(), String::new());
    imports.remove(&Segments::new());
    while let Some(circle) = imports::circle(&imports) {
        let names: Vec<_> = circle.iter().map(|module| module.join("::")).collect();
        circles += &format!("{} -> {}\n", names.join(" -> "), names[0]);
        let last = imports.get_mut(circle.last().unwrap()).unwrap();
        last.remove(&circle[0]);
    }
    assert!(circles.is_empty(), "these files form circles:\n{circles}");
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
        "Deadline",
        "sleep",
        "SystemTime::now",
        "use log",
    ];
    let sources = sources();
    let within = |name: &'static str| {
        let is_within =
            move |module: &Segments| (module.join("::") + "::").starts_with(&format!("{name}::"));
        let found: Vec<_> = sources
            .iter()
            .filter(|(module, _)| is_within(module))
            .collect();
        assert!(!found.is_empty(), "there is no module {name}");
        found
    };
    let pure = PURE.map(|name| (name, &io[..]));
    for (name, forbidden) in [&pure[..], &[("image", &["ureq", "crate::net", "Url"])]].concat() {
        for (module, code) in within(name) {
            for word in forbidden {
                assert!(!code.contains(word), "{} has {word}", module.join("::"));
            }
        }
    }
}
