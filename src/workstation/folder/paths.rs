//! Follows every upgrade path of a catalog, to find those on which a board would get stuck. This
//! file does no I/O.

use anyhow::{Result, bail, ensure};
use log::warn;

use super::boards::{boards_lacking, boards_of, describe, releases_for};
use crate::kubeadm::versions::check_steps;
use crate::release::{
    BoardNames, Catalog, CatalogEntry, Kubernetes, PublicKey, RunningImage, UpgradePath, Version,
};

/// What is wrong with the upgrade paths. Each list has at most one message for each board and
/// target, which is about the newest release that is affected.
#[derive(Default)]
pub struct PathProblems {
    /// The paths that no board can follow.
    pub broken: Vec<String>,
    /// The paths on which the signing key changes. A board can follow such a path only if it has
    /// the new key already, and the catalog does not show whether it has.
    pub key_changes: Vec<String>,
}

/// A release that a board may be running, and the keys that have signed it.
type Start<'a> = (&'a Version, &'a [PublicKey]);

impl PathProblems {
    /// Follows the paths from each release, even a pruned one, to `stable` and to each board's
    /// newest release. The paths to the releases in between are parts of those.
    pub fn of(catalog: &Catalog) -> Self {
        let mut problems = Self::default();
        for board in boards_of(catalog) {
            let releases = releases_for(catalog, &board);
            let pruned = catalog.pruned.iter();
            let pruned = pruned.filter(|it| board.accepts(it.compatible.as_deref()));
            let mut starts = Vec::from_iter(pruned.map(|it| (&it.version, &it.signers[..])));
            starts.extend(releases.iter().map(|it| (&it.version, &it.signers[..])));
            starts.sort_by(|a, b| b.0.cmp(a.0));

            let unblocked = releases.iter().copied();
            let unblocked =
                Vec::from_iter(unblocked.filter(|it| !catalog.blocked.contains(&it.version)));
            let is_target = |it: &&&CatalogEntry| {
                Some(*it) == unblocked.first() || catalog.is_stable(&it.version)
            };
            for target in unblocked.iter().filter(is_target) {
                let (mut broken, mut key_change) = (None, None);
                for &start in &starts {
                    match path(catalog, &board, start.0, target) {
                        Ok(path) => {
                            key_change = key_change.or(find_key_change(start, &path, &unblocked))
                        }
                        Err(error) => broken = broken.or(Some(format!("{error:#}"))),
                    }
                }
                let name = describe(&target.version, &board.configured);
                let named = |problem| format!("{name}: {problem}");
                problems.broken.extend(broken.map(named));
                problems.key_changes.extend(key_change.map(named));
            }
        }
        problems
    }
}

/// Logs what would stop a board, after a command has changed the catalog.
pub fn warn_of_problems(catalog: &Catalog) {
    let stable = catalog.stable.iter().flatten();
    let lacking = stable.flat_map(|stable| boards_lacking(catalog, stable));
    let paths = PathProblems::of(catalog);
    for problem in lacking.chain(paths.broken).chain(paths.key_changes) {
        warn!("{problem}");
    }
}

/// Fails if the `earlier` release says which Kubernetes it holds, and the later `version` does not.
/// A board could then skip a Kubernetes minor.
pub fn check_names_kubernetes(
    catalog: &Catalog,
    earlier: &CatalogEntry,
    version: &Version,
    declared: Option<Kubernetes>,
) -> Result<()> {
    let is_needed = earlier.declared_kubernetes.is_some() && catalog.counts_minors_of(earlier);
    let is_given = declared.is_some() || version.kubernetes().is_some_and(Kubernetes::is_plausible);
    ensure!(
        is_given || !is_needed,
        "{version} does not say which Kubernetes it holds, although {} does; publish it with \
         --kubernetes X.Y.Z",
        earlier.version
    );
    Ok(())
}

/// Returns the images that a board with Kubernetes installs on its way `from` one release `to`
/// another.
fn path(
    catalog: &Catalog,
    board: &BoardNames,
    from: &Version,
    to: &CatalogEntry,
) -> Result<Vec<CatalogEntry>> {
    let mut running = RunningImage {
        version: from.clone(),
        digest: None,
        kubernetes: None,
        kubelet: None,
        board: board.clone(),
        has_kubernetes: true,
    };
    let path = match catalog.path_to(&running, &to.version, false) {
        Ok(UpgradePath::Images(path)) => path,
        Ok(_) => return Ok(Vec::new()),
        Err(error) => {
            // `stepping: direct` cannot cure a fault that also stops a board without Kubernetes.
            running.has_kubernetes = false;
            catalog.path_to(&running, &to.version, false)?;
            bail!("{error:#}; if no board runs Kubernetes, set `stepping: direct` in the catalog")
        }
    };
    if let Ok(earlier) = catalog.image(from, board) {
        check_names_kubernetes(catalog, earlier, &to.version, to.declared_kubernetes)?;
    }
    let kubernetes = catalog.kubernetes_of(&running);
    if kubernetes.is_some_and(Kubernetes::is_plausible) && catalog.counts_minors_of(to) {
        check_steps(kubernetes, &path)?;
    }
    Ok(path)
}

/// Returns a message about the first step of the `path` that no key of the release before it has
/// signed. `releases` are those that the board may install, with the newest first.
fn find_key_change(
    start: Start,
    path: &[CatalogEntry],
    releases: &[&CatalogEntry],
) -> Option<String> {
    let (mut from, mut keys) = start;
    for to in path {
        if !keys.is_empty() && to.are_signers_known() && !is_signed_by(to, keys) {
            return Some(describe_key_change((from, keys), to, releases));
        }
        (from, keys) = (&to.version, &to.signers);
    }
    None
}

fn describe_key_change(
    (from, keys): Start,
    to: &CatalogEntry,
    releases: &[&CatalogEntry],
) -> String {
    let version = &to.version;
    let bridge = releases.iter().find(|it| {
        (*from < it.version && it.version < *version)
            && is_signed_by(it, keys)
            && is_signed_by(it, &to.signers)
    });
    let cure = match bridge {
        Some(bridge) => format!(
            "{} has both signatures, so give it `required: true` in the catalog",
            bridge.version
        ),
        None if to.signers.is_empty() => format!("publish {version} again with one of those keys"),
        None => format!(
            "publish {version} again with one of those keys; or, if the image of {from} has the \
             new public key, publish {from} again with the new key"
        ),
    };
    format!(
        "no key that signed {from} has signed {version}, so boards that have only those keys will \
         refuse it; {cure}"
    )
}

fn is_signed_by(image: &CatalogEntry, keys: &[PublicKey]) -> bool {
    image.signers.iter().any(|it| keys.contains(it))
}
