//! Tests that each relative link in the manual leads to a file, and each anchor to a heading.

use std::fs;
use std::path::{Path, PathBuf};

fn pages() -> Vec<PathBuf> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let top = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md"].map(|name| root.join(name));
    fs::read_dir(root.join("docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().is_some_and(|it| it == "md"))
        .chain(top)
        .collect()
}

/// Returns the text of `page` without its code blocks, in which `#` does not start a heading.
fn prose(page: &Path) -> String {
    let text = fs::read_to_string(page).unwrap();
    text.split("```").step_by(2).collect()
}

/// Returns the anchor that GitHub gives to a heading.
fn anchor_of(heading: &str) -> String {
    let title = heading.trim_start_matches('#').trim().to_lowercase();
    title
        .replace(' ', "-")
        .replace(|c: char| !c.is_alphanumeric() && c != '-' && c != '_', "")
}

fn leads_somewhere(page: &Path, link: &str) -> bool {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = match file {
        "" => page.to_path_buf(),
        _ => page.parent().unwrap().join(file),
    };
    let is_wanted = |line: &str| line.starts_with('#') && anchor_of(line) == anchor;
    target.exists() && (anchor.is_empty() || prose(&target).lines().any(is_wanted))
}

#[test]
fn every_link_in_the_manual_leads_somewhere() {
    let mut dead = Vec::new();
    for page in pages() {
        for rest in prose(&page).split("](").skip(1) {
            let (link, _) = rest.split_once(')').unwrap();
            if !link.contains("://") && !leads_somewhere(&page, link) {
                dead.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(dead.is_empty(), "dead links:\n{}", dead.join("\n"));
}
