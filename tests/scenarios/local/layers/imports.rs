//! Finds out which files of a crate import which, by reading their tokens.

use std::collections::{BTreeMap, BTreeSet};

use proc_macro2::{TokenStream, TokenTree};

/// The segments of a path such as `boot::State`. A module is named by its path from the crate's
/// root.
pub type Segments = Vec<String>;

/// For each module, the modules that define the items which it uses.
pub type Imports = BTreeMap<Segments, BTreeSet<Segments>>;

/// The names that one file imports or mentions.
#[derive(Default)]
struct Names {
    /// Each name that a `use` brings into scope, and the path that it stands for.
    aliases: BTreeMap<String, Segments>,
    /// Every path in the code. A `pub use` only passes a name on, so its path is not among these.
    mentions: Vec<Segments>,
}

/// Returns the imports between these modules, each of which is given with its code. A name that
/// is re-exported counts as an import of the file that defines it.
pub fn between(modules: &[(Segments, &str)]) -> Imports {
    let read = |(module, code): &(Segments, &str)| {
        let mut names = Names::default();
        names.read(code.parse().unwrap());
        (module.clone(), names)
    };
    let files: BTreeMap<_, _> = modules.iter().map(read).collect();
    let imports_of = |(module, names): (&Segments, &Names)| {
        let mentions = names.mentions.iter();
        let homes = mentions.filter_map(|path| home_of(&files, module, path));
        let others = homes.filter(|home| home != module);
        (module.clone(), others.collect())
    };
    files.iter().map(imports_of).collect()
}

/// Returns a circle of imports, if there is one: each module in it imports the next, and the last
/// imports the first.
pub fn circle(imports: &Imports) -> Option<Vec<Segments>> {
    // A module whose imports have all been removed is in no circle.
    let mut left = imports.clone();
    let next_of = |left: &Imports, module: &Segments| {
        let mut imported = imports[module].iter();
        imported.find(|it| left.contains_key(*it)).cloned()
    };
    while let Some(leaf) = left.keys().find(|it| next_of(&left, it).is_none()) {
        left.remove(&leaf.clone());
    }
    let mut way = vec![left.keys().next()?.clone()];
    loop {
        let next = next_of(&left, way.last()?)?;
        match way.iter().position(|module| *module == next) {
            Some(start) => return Some(way.split_off(start)),
            None => way.push(next),
        }
    }
}

/// Returns the module that defines the item which `path` refers to inside `module`, or `None` if
/// `path` refers to a module.
fn home_of(
    files: &BTreeMap<Segments, Names>,
    module: &[String],
    path: &[String],
) -> Option<Segments> {
    let (first, rest) = path.split_first()?;
    let child = [module, &path[..1]].concat();
    let alias = files.get(module)?.aliases.get(first);
    match (first.as_str(), alias) {
        ("crate", _) => home_of(files, &[], rest),
        ("self", _) => home_of(files, module, rest),
        ("super", _) => home_of(files, module.split_last()?.1, rest),
        _ if files.contains_key(&child) && (alias.is_none() || !rest.is_empty()) => {
            home_of(files, &child, rest)
        }
        // If an alias's path begins with the alias's own name, it refers to another crate, unless a
        // child module has that name.
        (_, Some(alias)) if alias[0] != *first || files.contains_key(&child) => {
            home_of(files, module, &[alias, rest].concat())
        }
        _ => Some(module.into()),
    }
}

impl Names {
    fn read(&mut self, code: TokenStream) {
        let tokens: Vec<_> = code.into_iter().collect();
        let word = |at: usize| tokens.get(at).map(word_of).unwrap_or_default();
        let mut at = 0;
        while let Some(token) = tokens.get(at) {
            let before = word(at.wrapping_sub(1));
            match token {
                TokenTree::Group(group) => self.read(group.stream()),
                TokenTree::Ident(_) if word(at) == "use" && word(at + 1) != "<" => {
                    let end = (at..).find(|&at| word(at) == ";").unwrap();
                    let is_public = before == "pub" || word(at.wrapping_sub(2)) == "pub";
                    self.read_use(&[], &tokens[at + 1..end], is_public);
                    at = end;
                }
                TokenTree::Ident(_) if ![".", "fn", "mod"].contains(&before.as_str()) => {
                    let mut path = vec![word(at)];
                    while word(at + 1) == ":" && word(at + 2) == ":" {
                        at += 3;
                        path.push(word(at));
                    }
                    self.mentions.push(path);
                }
                _ => {}
            }
            at += 1;
        }
    }

    /// Reads a tree such as `a::{b, c::d as e}`, whose paths all begin with `prefix`.
    fn read_use(&mut self, prefix: &[String], tree: &[TokenTree], is_public: bool) {
        for branch in tree.split(|token| word_of(token) == ",") {
            let words = branch.iter().map(word_of);
            let mut path = prefix.to_vec();
            let segments = words.take_while(|word| word != "as");
            path.extend(segments.filter(|word| !["", ":", "*", "self"].contains(&word.as_str())));
            match branch.last() {
                Some(TokenTree::Group(group)) => {
                    self.read_use(&path, &Vec::from_iter(group.stream()), is_public)
                }
                Some(last) => {
                    let name = Some(word_of(last)).filter(|name| name != "self");
                    let name = name.or(path.last().cloned()).unwrap();
                    self.mentions.extend((!is_public).then(|| path.clone()));
                    self.aliases.insert(name, path);
                }
                None => {}
            }
        }
    }
}

/// Returns the text of a name or a punctuation mark, and nothing for other tokens.
fn word_of(token: &TokenTree) -> String {
    match token {
        TokenTree::Ident(_) | TokenTree::Punct(_) => token.to_string(),
        TokenTree::Group(_) | TokenTree::Literal(_) => String::new(),
    }
}

#[test]
fn a_circle_is_found_however_the_imports_are_written() {
    let circle_in = |parent: &str, first: &str, second: &str| {
        let module = |path: &str| path.split_terminator("::").map(String::from).collect();
        let files = [("", ""), ("p", parent), ("p::a", first), ("p::b", second)];
        circle(&between(&files.map(|(path, code)| (module(path), code))))
    };
    let exports = "pub use self::a::A; pub(crate) use b::{B, f};";
    assert_eq!(circle_in(exports, "use super::B;", "fn f(a: u8) {}"), None);
    for (parent, first, second) in [
        (exports, "use super::B;", "use super::{A as _};"),
        (
            exports,
            "use crate::p::b::{self};  fn g() { b::f() }",
            "type B = super::A;",
        ),
        (
            exports,
            "fn g() { crate::p::f() }",
            "use crate::p; m!(p::A);",
        ),
        ("fn h() { a::g() }", "use super::b::B;", "use super::h;"),
        ("pub use a::A; fn h(_: A) {}", "use super::h;", ""),
    ] {
        assert!(circle_in(parent, first, second).is_some(), "{first}");
    }
}
