//! Decides whether a failed pass is tried again at once, or only after its pause.

use std::sync::Arc;

use super::fact::Fact;
use super::facts::Facts;
use super::selection;
use crate::fault::Reason;
use crate::release::Catalog;
use crate::source::UpgradeOrigin;

/// Whether the pass has failed, and something that may cure that has changed since `before`: an
/// OSUpgrade, the choice among the OSUpgrades, or a catalog. `is_edited` says whether the OSUpgrades
/// differ at all. Only then are their inline catalogs parsed and compared.
pub fn is_due(before: &Facts, now: &Facts, is_edited: bool) -> bool {
    let Some(failure) = &now.setbacks.failure else {
        return false;
    };
    let current = |facts| Some(selection::current(facts).ok()??.tag);
    is_edited && wishes(now) != wishes(before)
        || current(now) != current(before)
        || failure.reason != Reason::KeepsChanging && offers(now) != offers(before)
}

/// Returns the OSUpgrades. If they come from a server, each has its inline catalog beside it, in
/// the form that `without_queries` gives.
fn wishes(facts: &Facts) -> Vec<impl PartialEq> {
    let is_from_server = matches!(
        &facts.setup.origin,
        UpgradeOrigin::Document { location, .. } if location.is_remote()
    );
    let upgrades = facts.upgrades().unwrap_or_default().iter().cloned();
    let wishes = upgrades.map(|mut upgrade| {
        let spec = upgrade.spec.as_mut().ok().filter(|_| is_from_server);
        let inline = spec.and_then(|spec| Arc::make_mut(spec).catalog.inline.take());
        let catalog = inline.map(|text| Catalog::parse(&text).ok().map(without_queries));
        (upgrade, catalog)
    });
    wishes.collect()
}

/// Returns the catalogs that come from a URL.
fn offers(facts: &Facts) -> Vec<Catalog> {
    let catalogs = facts.remote_catalogs().filter_map(|fact| match fact {
        Fact::Catalog(_, catalog) => Some(without_queries(Catalog::clone(catalog))),
        _ => None,
    });
    catalogs.collect()
}

/// Cuts the query off each URL, because a server may sign its URLs anew for each request.
fn without_queries(mut catalog: Catalog) -> Catalog {
    for image in &mut catalog.images {
        let deltas = image.deltas.iter_mut().flatten().map(|it| &mut it.url);
        for url in deltas.chain([&mut image.url]) {
            url.truncate(url.find('?').unwrap_or(url.len()));
        }
    }
    catalog
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::cluster::Upgrade;
    use crate::release::{CatalogSource, Digest, Spec, Tag};
    use crate::rollout::examples::factory_pass;
    use crate::rollout::{Action, Ending, Pass, Setup};
    use crate::source::Location;

    const ADDRESS: &str = "https://images/catalog.yaml";

    /// Returns a catalog whose only entry has this `key` and `value`.
    fn catalog(key: &str, value: &str) -> Value {
        let checksum = Digest::of("").to_string();
        let mut image = json!({"version": "v1.32.1", "url": "os?token=1", "checksum": checksum});
        image[key] = value.into();
        json!({"stable": "v1.32.1", "images": [image]})
    }

    /// Whether a failed pass that follows the document at `from` starts again, when the `fact`
    /// about its catalog changes to one with this `key` and `value`.
    fn is_retried(from: &str, fact: fn(Value) -> Fact, key: &str, value: &str) -> bool {
        let facts = factory_pass("v1.32.0", Tag::of("0"), false).facts;
        let from = Location::from_argument(from).unwrap();
        let origin = UpgradeOrigin::of_document(&from, "board".into());
        let setup = Setup::clone(&facts.setup);
        let mut pass = Pass::new(Setup { origin, ..setup }, facts.board);
        let cause = Reason::SourceUnavailable.cause("it has failed");
        pass.facts.learn(fact(catalog("url", "os?token=1")));
        pass.facts.setbacks.failure = Some(cause.clone());
        let changes = vec![fact(catalog(key, value))];
        pass.observe(&Action::End(Ending::Failed(cause)), None, changes);
        pass.facts.setbacks.failure.is_none()
    }

    fn followed(catalog: Value) -> Fact {
        let spec = Spec::to_follow(&catalog.to_string()).unwrap();
        Fact::Upgrades(vec![Upgrade::of(Ok(spec))], Vec::new())
    }

    fn named_by_an_upgrade(catalog: Value) -> Fact {
        let (inline, url) = (None, Some(ADDRESS.into()));
        let catalog = Catalog::parse(&catalog.to_string()).unwrap();
        Fact::Catalog(CatalogSource { inline, url }, catalog.into())
    }

    #[test]
    fn any_repair_of_a_catalog_starts_a_retry_and_a_url_that_is_signed_anew_does_not() {
        for fact in [followed, named_by_an_upgrade] {
            assert!(!is_retried(ADDRESS, fact, "url", "os?token=2"));
            for (key, value) in [
                ("url", "other?token=1"),
                ("signature", "new"),
                ("compatible", "gateway"),
                ("kubernetes", "v1.32.5"),
                ("size", "5"),
            ] {
                assert!(is_retried(ADDRESS, fact, key, value), "{key}");
            }
        }
    }

    #[test]
    fn any_edit_of_a_file_that_is_followed_starts_a_retry() {
        assert!(is_retried("/catalog.yaml", followed, "url", "os?token=2"));
    }
}
