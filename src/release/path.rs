//! Finds the upgrade path from the running version to the wanted version.

use std::collections::BTreeSet;

use anyhow::Result;

use super::catalog::{Stepping, UnusableEntry};
use super::{
    BoardNames, Catalog, CatalogEntry, Digest, Kubernetes, Minor, Tag, Version, VersionRef,
};
use crate::fault::fail;

/// What is known about the running image and its board. An upgrade path starts from this.
#[derive(Clone, Debug)]
pub struct RunningImage {
    pub version: Version,
    /// The digest of the running image, if its slot record gives one.
    pub digest: Option<Digest>,
    /// The Kubernetes version of the running image, if its slot record gives one.
    pub kubernetes: Option<Kubernetes>,
    /// The version that the node's kubelet reports.
    pub kubelet: Option<Kubernetes>,
    pub board: BoardNames,
    /// Whether the board is in a cluster, or has some sign of Kubernetes.
    pub has_kubernetes: bool,
}

/// What a board has to install to reach the wanted version.
#[derive(Clone, Debug, PartialEq)]
pub enum UpgradePath {
    /// The board already runs the wanted version.
    Reached,
    /// The board runs a higher version, and downgrades are not allowed.
    AlreadyNewer,
    /// The images to install, in order and with a reboot for each. The list is never empty, and the
    /// target comes last.
    Images(Vec<CatalogEntry>),
}

impl Catalog {
    /// Returns the version that an OSUpgrade asks for, looking `stable` up in this catalog.
    pub fn resolve(&self, version: &VersionRef) -> Result<Version> {
        match (version, &self.stable) {
            (VersionRef::Exactly(version), _) | (VersionRef::Stable, Ok(Some(version))) => {
                Ok(version.clone())
            }
            (VersionRef::Stable, Err(problem)) => fail!(InvalidCatalog, "bad catalog: {problem}"),
            (VersionRef::Stable, Ok(None)) => fail!(
                InvalidCatalog,
                "the catalog has no `stable` key; `slotup catalog DIR stable VERSION` sets it"
            ),
        }
    }

    /// Returns the highest version that is not blocked, among those that this `board` can install.
    pub fn newest_for(&self, board: &BoardNames) -> Result<&Version> {
        let unblocked = || {
            let images = self.images.iter();
            images.filter(|it| !self.blocked.contains(&it.version))
        };
        let ours = unblocked().filter(|it| board.accepts(it.compatible.as_deref()));
        if let Some(version) = ours.map(|it| &it.version).max() {
            return Ok(version);
        }
        board.check(unblocked().find_map(|it| it.compatible.as_deref()))?;
        let note = self.skipped_entry_note();
        fail!(NotInCatalog, "the catalog has no unblocked image{note}")
    }

    /// Returns the upgrade path from the running image to the version `to`. If the board already
    /// runs that version but the catalog lists another checksum for it, it is installed again.
    pub fn path_to(
        &self,
        from: &RunningImage,
        to: &Version,
        allow_downgrade: bool,
    ) -> Result<UpgradePath> {
        if from.version > *to && !allow_downgrade {
            return Ok(UpgradePath::AlreadyNewer);
        }
        let board = &from.board;
        if from.version == *to {
            let listed = self.image(to, board).ok().map(|image| image.checksum);
            if listed.zip(from.digest).is_none_or(|(a, b)| a == b) {
                return Ok(UpgradePath::Reached);
            }
        }
        let last = self.unblocked_image(to, board)?;
        let mut path = match self.steps_through_minors(from, last) {
            // A version this high, such as 24.10.0, is probably a year and a month. Such versions
            // leave gaps, so a missing step is not an error.
            true if last.kubernetes() > Some(Kubernetes::MAX) => {
                self.steps_between(from, last).unwrap_or_default()
            }
            true => self.steps_between(from, last)?,
            false => Vec::new(),
        };
        for required in self.required_between(from, to)? {
            let place = path.partition_point(|step| step.version < required.version);
            if path.get(place) != Some(required) {
                path.insert(place, required.clone());
            }
        }
        path.push(last.clone());
        Ok(UpgradePath::Images(path))
    }

    /// Whether the path from the running image to `last` has a step for each Kubernetes minor.
    fn steps_through_minors(&self, from: &RunningImage, last: &CatalogEntry) -> bool {
        let starts_at_release = self
            .kubernetes_of(from)
            .is_some_and(Kubernetes::is_plausible);
        match self.stepping {
            None if last.declared_kubernetes.is_none() => {
                from.has_kubernetes && (starts_at_release || self.counts_minors_of(last))
            }
            _ => self.counts_minors_of(last),
        }
    }

    /// Whether a board with Kubernetes takes the minor of `image` for a Kubernetes minor, which it
    /// must not skip.
    pub fn counts_minors_of(&self, image: &CatalogEntry) -> bool {
        match &self.stepping {
            Some(stepping) => *stepping == Stepping::Minor,
            None => {
                image.declared_kubernetes.is_some()
                    || image.kubernetes().is_some_and(Kubernetes::is_plausible)
            }
        }
    }

    /// Returns the required images that lie strictly between the running image and the higher
    /// version `to`. A required image that is blocked is left out only if the board's next release
    /// is required too, and so replaces it.
    fn required_between(&self, from: &RunningImage, to: &Version) -> Result<Vec<&CatalogEntry>> {
        let is_between = |version: &Version| from.version < *version && version < to;
        for entry in self.unusable.iter().filter(|it| it.may_be_required) {
            if from.board.accepts(entry.compatible.as_deref())
                && from.version < *to
                && entry.version.as_ref().is_none_or(is_between)
            {
                fail!(InvalidCatalog, "bad catalog: {}", entry.problem);
            }
        }
        let images = || {
            let all = self.images.iter();
            all.filter(|it| from.board.accepts(it.compatible.as_deref()))
        };
        let required = images().filter(|it| it.is_required).map(|it| &it.version);
        let (required, mut steps) = (BTreeSet::from_iter(required), Vec::new());
        for &version in required.iter().filter(|it| is_between(it)) {
            if !self.blocked.contains(version) {
                steps.push(self.image(version, &from.board)?);
                continue;
            }
            let later = images().map(|it| &it.version);
            let later = later.filter(|it| *it > version && !self.blocked.contains(it));
            if !later.min().is_some_and(|next| required.contains(next)) {
                fail!(
                    NoUpgradePath,
                    "the upgrade path from {} to {to} goes through {version}, which is required \
                     and blocked; to replace it, make the next release required",
                    from.version
                );
            }
        }
        Ok(steps)
    }

    /// Whether a node that upgrades to `to` may be given the image with this checksum, as its
    /// target or as a step on the way. Returns `None` if `to` has no image that may be installed.
    pub fn leads_through(&self, checksum: &str, to: &Version) -> Option<bool> {
        let usable = || {
            self.images
                .iter()
                .filter(|i| !self.blocked.contains(&i.version))
        };
        let last = usable().find(|image| image.version == *to)?;
        let is_step = |image: &CatalogEntry| {
            let minor = minor_of(image);
            let is_higher = |other: &CatalogEntry| {
                minor_of(other) == minor
                    && other.version > image.version
                    && may_be_for_board(other, image.compatible.as_deref())
            };
            let is_last_of_minor = self.counts_minors_of(last)
                && minor.is_some()
                && minor < minor_of(last)
                && !usable().any(is_higher);
            is_last_of_minor || image.is_required && image.version < *to
        };
        Some(usable().any(|image| {
            image.checksum.to_string() == checksum && (image.version == *to || is_step(image))
        }))
    }

    /// Returns the Kubernetes version of the running image. It comes from the slot record, else
    /// from the catalog, else from the image's own version. If that gives none, or one too high to
    /// be real, the version that the kubelet reports is preferred.
    pub fn kubernetes_of(&self, running: &RunningImage) -> Option<Kubernetes> {
        let listed = self.image(&running.version, &running.board);
        let pruned = self.pruned.iter().find(|it| {
            it.version == running.version && running.board.accepts(it.compatible.as_deref())
        });
        let known = running
            .kubernetes
            .or(listed.ok().and_then(CatalogEntry::kubernetes))
            .or(pruned.and_then(|it| it.kubernetes));
        match known.or(running.version.kubernetes()) {
            Some(declared) if declared <= Kubernetes::MAX => Some(declared),
            declared => running.kubelet.or(declared),
        }
    }

    /// Returns the digest of the running image, from its slot record or else from the catalog.
    pub fn digest_of(&self, running: &RunningImage) -> Option<Digest> {
        let listed = self.image(&running.version, &running.board);
        running.digest.or(listed.ok().map(|image| image.checksum))
    }

    /// Returns the highest unblocked image of each Kubernetes minor that lies strictly between
    /// `from` and `to`. There are no steps if the minor of either is unknown.
    fn steps_between(&self, from: &RunningImage, to: &CatalogEntry) -> Result<Vec<CatalogEntry>> {
        let board = &from.board;
        let start = self.kubernetes_of(from).map(|version| version.minor);
        let Some((start, end)) = start.zip(minor_of(to)) else {
            return Ok(Vec::new());
        };
        if start.0 != end.0 {
            fail!(
                NoUpgradePath,
                "no path from Kubernetes {start} ({}) to {end} ({}); give both versions a \
                 `kubernetes` key in the catalog",
                from.version,
                to.version
            );
        }
        let mut steps = Vec::new();
        let towards = |minor: u64| if end > start { minor + 1 } else { minor - 1 };
        let mut minor = start;
        while minor.1.abs_diff(end.1) > 1 {
            minor.1 = towards(minor.1);
            let usable = self.images.iter().filter(|image| {
                minor_of(image) == Some(minor)
                    && board.accepts(image.compatible.as_deref())
                    && !self.blocked.contains(&image.version)
            });
            let Some(highest) = usable.map(|image| &image.version).max() else {
                fail!(
                    NoUpgradePath,
                    "the upgrade path from {} to {} goes through Kubernetes {minor}, and the catalog \
                     has no unblocked image of it for this board{}",
                    from.version,
                    to.version,
                    self.skipped_entry_note()
                );
            };
            steps.push(self.image(highest, board)?.clone());
        }
        Ok(steps)
    }

    /// Returns all entries for the image with this digest. One image may be listed for several
    /// boards.
    pub fn entries_of(&self, digest: Digest) -> impl Iterator<Item = &CatalogEntry> {
        self.images.iter().filter(move |it| it.checksum == digest)
    }

    /// Returns a tag of the checksums of all images of this `version`, whichever board they are
    /// for.
    pub fn images_tag(&self, version: &Version) -> Tag {
        let images = self.images.iter().filter(|it| it.version == *version);
        let checksums = BTreeSet::from_iter(images.map(|it| it.checksum.to_string()));
        Tag::of(&String::from_iter(checksums))
    }

    /// Returns the entry of `version` for this board, and fails if that version is blocked.
    pub fn unblocked_image(&self, version: &Version, board: &BoardNames) -> Result<&CatalogEntry> {
        if self.blocked.contains(version) {
            fail!(VersionBlocked, "the catalog blocks {version}");
        }
        self.image(version, board)
    }

    /// Returns the entry of `version` for this board. An entry that names the board is preferred to
    /// one that names none, and a more specific name is preferred to a less specific one.
    pub fn image(&self, version: &Version, board: &BoardNames) -> Result<&CatalogEntry> {
        let listed = || self.images.iter().filter(|it| it.version == *version);
        for name in board.all().iter().map(Some).chain([None]) {
            // If the best entry for this board is unusable, another entry must not take its place.
            let was_meant = |entry: &&UnusableEntry| {
                entry.version.as_ref() == Some(version) && entry.compatible.as_ref() == name
            };
            if let Some(UnusableEntry { problem, .. }) = self.unusable.iter().find(was_meant) {
                fail!(InvalidCatalog, "bad catalog: {problem}");
            }
            if let Some(image) = listed().find(|it| it.compatible.as_ref() == name) {
                return Ok(image);
            }
        }
        board.check(listed().find_map(|it| it.compatible.as_deref()))?;
        fail!(
            NotInCatalog,
            "the catalog has no image of {version}{}",
            self.skipped_entry_note()
        )
    }

    /// Returns the text to append to a message about a missing image. It names the first entry that
    /// was skipped, and is empty if there is none.
    fn skipped_entry_note(&self) -> String {
        let first = self.skipped_entries().next();
        first.map_or(String::new(), |problem| {
            format!("; an entry was skipped: {problem}")
        })
    }
}

fn minor_of(image: &CatalogEntry) -> Option<Minor> {
    image.kubernetes().map(|version| version.minor)
}

/// Whether `image` and `board` do not name two different boards.
fn may_be_for_board(image: &CatalogEntry, board: Option<&str>) -> bool {
    image
        .compatible
        .as_deref()
        .zip(board)
        .is_none_or(|(a, b)| a == b)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fault::Reason;

    /// Builds a catalog. Each of `entries` is a version, which more keys may follow.
    fn catalog(head: &str, entries: &[&str]) -> Catalog {
        let images = entries.iter().map(|entry| {
            format!(
                "- {{url: u, checksum: {}, version: {entry}}}\n",
                Digest::of(entry)
            )
        });
        Catalog::parse(&format!("{head}\nimages:\n{}", images.collect::<String>())).unwrap()
    }

    fn running(version: &str) -> RunningImage {
        RunningImage {
            version: version.parse().unwrap(),
            digest: None,
            kubernetes: None,
            kubelet: None,
            has_kubernetes: true,
            board: BoardNames {
                configured: Some("gateway".into()),
                ..BoardNames::default()
            },
        }
    }

    fn outcome(catalog: &Catalog, from: &RunningImage, to: &str, downgrade: bool) -> String {
        let to = catalog.resolve(&to.parse().unwrap());
        match to.and_then(|to| catalog.path_to(from, &to, downgrade)) {
            Ok(UpgradePath::Images(path)) => {
                let versions: Vec<_> = path.iter().map(|i| i.version.to_string()).collect();
                versions.join(" ")
            }
            Ok(path) => format!("{path:?}"),
            Err(error) => format!("{:?}", Reason::of(&error)),
        }
    }

    #[test]
    fn paths_take_the_highest_unblocked_version_of_each_minor() {
        let versions = [
            "1.31.0", "1.32.9", "1.32.10", "1.33.1", "1.33.2", "1.34.3", "1.36.0",
        ];
        let catalog = catalog("stable: v1.34.3\nblocked: [v1.33.2]", &versions);
        for (from, to, downgrade, expected) in [
            ("1.31.0", "stable", false, "v1.32.10 v1.33.1 v1.34.3"),
            ("1.33.2", "1.34.3", false, "v1.34.3"),
            ("1.34.3-rc.1", "1.34.3", false, "v1.34.3"),
            ("1.34.3", "stable", false, "Reached"),
            ("1.34.3", "1.31.0", false, "AlreadyNewer"),
            ("1.34.3", "1.31.0", true, "v1.33.1 v1.32.10 v1.31.0"),
            ("1.32.9", "1.33.2", false, "VersionBlocked"),
            ("1.32.9", "1.33.7", false, "NotInCatalog"),
            ("1.34.3", "1.36.0", false, "NoUpgradePath"),
            ("0.9.0", "1.31.0", false, "NoUpgradePath"),
        ] {
            let got = outcome(&catalog, &running(from), to, downgrade);
            assert_eq!(got, expected, "{from} -> {to}");
        }
    }

    #[test]
    fn direct_stepping_skips_minors() {
        let catalog = catalog("stepping: direct", &["1.33.0", "2.0.0"]);
        assert_eq!(
            outcome(&catalog, &running("1.31.0"), "2.0.0", false),
            "v2.0.0"
        );
        assert_eq!(
            outcome(&catalog, &running("1.31.0"), "stable", false),
            "InvalidCatalog"
        );
    }

    #[test]
    fn only_a_board_with_kubernetes_steps_through_minors() {
        let versions = ["1.1.0", "1.3.0", "2.0.0", "1.33.0", "1.34.0"];
        for (head, has_kubernetes, from, to, expected) in [
            ("", false, "1.0.0", "1.3.0", "v1.3.0"),
            ("", false, "1.32.0", "1.34.0", "v1.34.0"),
            ("", false, "1.32.0", "2.0.0", "v2.0.0"),
            ("", true, "1.32.0", "1.34.0", "v1.33.0 v1.34.0"),
            ("", true, "1.0.0", "1.3.0", "v1.3.0"),
            (
                "stepping: minor",
                false,
                "1.32.0",
                "1.34.0",
                "v1.33.0 v1.34.0",
            ),
            ("stepping: minor", true, "1.0.0", "1.3.0", "NoUpgradePath"),
        ] {
            let from = RunningImage {
                has_kubernetes,
                ..running(from)
            };
            let got = outcome(&catalog(head, &versions), &from, to, false);
            assert_eq!(got, expected, "{head} {from:?}");
        }
    }

    #[test]
    fn a_required_release_is_never_skipped_on_the_way_up() {
        let entries = [
            "1.32.4, required: true",
            "1.32.5, required: true, compatible: other",
            "1.32.9",
            "1.33.1, required: true",
            "1.33.2, required: true",
            "1.33.3",
            "1.34.0",
        ];
        for (head, from, to, expected) in [
            (
                "",
                "1.32.0",
                "1.34.0",
                "v1.32.4 v1.33.1 v1.33.2 v1.33.3 v1.34.0",
            ),
            ("", "1.32.4", "1.33.1", "v1.33.1"),
            ("", "1.34.0", "1.32.9", "v1.33.3 v1.32.9"),
            (
                "stepping: direct",
                "1.33.0",
                "1.34.0",
                "v1.33.1 v1.33.2 v1.34.0",
            ),
            (
                "blocked: [1.33.3]",
                "1.32.9",
                "1.34.0",
                "v1.33.1 v1.33.2 v1.34.0",
            ),
            ("blocked: [1.33.1]", "1.32.9", "1.33.3", "v1.33.2 v1.33.3"),
            ("blocked: [1.33.2]", "1.32.9", "1.33.3", "NoUpgradePath"),
            ("blocked: [1.33.2]", "1.33.2", "1.33.3", "v1.33.3"),
        ] {
            let got = outcome(&catalog(head, &entries), &running(from), to, true);
            assert_eq!(got, expected, "{head} {from} -> {to}");
        }
        let (catalog, last) = (catalog("", &entries), "1.34.0".parse().unwrap());
        let leads = |entry| catalog.leads_through(&Digest::of(entry).to_string(), &last);
        assert_eq!(
            [entries[3], "unlisted"].map(leads),
            [Some(true), Some(false)]
        );
    }

    #[test]
    fn a_mistake_in_a_required_entry_does_not_let_a_board_skip_it() {
        for (entry, expected) in [
            ("1.34.1, requried: true", "InvalidCatalog"),
            ("1.34.1, required: ture", "InvalidCatalog"),
            ("1.34.1, required: true, size: big", "InvalidCatalog"),
            ("1.34.x, required: true", "InvalidCatalog"),
            ("1.33.1, required: true, size: big", "v1.34.3"),
            ("1.34.1, required: false, size: big", "v1.34.3"),
        ] {
            let catalog = catalog("", &[entry, "1.34.3"]);
            let got = outcome(&catalog, &running("1.34.0"), "1.34.3", false);
            assert_eq!(got, expected, "{entry}");
        }
    }

    #[test]
    fn the_kubernetes_key_decides_the_steps() {
        let catalog = catalog(
            "",
            &[
                "5.0.0, kubernetes: v1.32.1",
                "6.0.0, kubernetes: v1.33.0",
                "9.0.0, kubernetes: 1.34.0-r2",
            ],
        );
        assert_eq!(
            outcome(&catalog, &running("5.0.0"), "9.0.0", false),
            "v6.0.0 v9.0.0"
        );
        let mut unlisted = running("7.0.0");
        unlisted.kubernetes = "v1.33.0".parse().ok();
        assert_eq!(outcome(&catalog, &unlisted, "9.0.0", false), "v9.0.0");
    }

    #[test]
    fn calendar_versions_need_no_steps_unless_their_kubernetes_is_known() {
        let plain = catalog("", &["2025.12.1", "2026.02.1", "2026.10.1"]);
        for to in ["2026.02.1", "2026.10.1"] {
            assert_eq!(outcome(&plain, &running("2025.11.1"), to, false), to);
        }
        let short = catalog("", &["25.12.0"]);
        assert_eq!(
            outcome(&short, &running("24.10.0"), "25.12.0", false),
            "v25.12.0"
        );
        let entries = ["2026.02, kubernetes: 1.33.4", "2026.10, kubernetes: 1.34.3"];
        let mut from = running("2025.11");
        from.kubelet = "v1.32.0".parse().ok();
        let path = outcome(&catalog("", &entries), &from, "2026.10", false);
        assert_eq!(path, "2026.02 2026.10");
    }

    #[test]
    fn an_entry_that_cannot_be_read_stops_only_the_boards_that_need_it() {
        for (bad_entry, expected) in [
            ("1.34.3, size: big, compatible: other", "v1.34.3"),
            ("1.34.4, size: big", "v1.34.3"),
            ("1.34.3, compatible: [other, third]", "v1.34.3"),
            ("1.34.3, size: big, compatible: gateway", "InvalidCatalog"),
            ("1.34.3, size: 1", "InvalidCatalog"),
        ] {
            let catalog = catalog("", &["1.34.3", bad_entry]);
            let got = outcome(&catalog, &running("1.34.0"), "1.34.3", false);
            assert_eq!(got, expected, "{bad_entry}");
        }
    }

    #[test]
    fn the_running_version_with_another_checksum_is_installed() {
        let catalog = catalog("", &["1.34.3"]);
        for (content, expected) in [("1.34.3", "Reached"), ("rebuilt", "v1.34.3")] {
            let mut from = running("1.34.3");
            from.digest = Some(Digest::of(content));
            assert_eq!(outcome(&catalog, &from, "1.34.3", false), expected);
        }
    }

    #[test]
    fn images_for_other_boards_are_not_used() {
        let catalog = catalog(
            "",
            &[
                "1.33.1, compatible: gateway",
                "1.33.2, compatible: x",
                "1.34.0",
            ],
        );
        let from = running("1.32.0");
        assert_eq!(outcome(&catalog, &from, "1.34.0", false), "v1.33.1 v1.34.0");
        assert_eq!(
            outcome(&catalog, &from, "1.33.2", false),
            "IncompatibleImage"
        );
    }
}
