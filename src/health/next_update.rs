//! The gate that an image fails if it could not install the next one. Once such an image is
//! confirmed, only a person at the board can replace it.
//!
//! The next image is taken to come by the same way as this one. What an edit of the OSUpgrade
//! can repair, such as a catalog on plain http or a missing time zone, is not checked.

use std::time::Duration;

use anyhow::{Context, Result};

use super::verdict::GateFailure;
use crate::board::Board;
use crate::boot::{Record, Requester, Why};
use crate::cluster::{Client, Node, Upgrade, check_may_follow_upgrades};
use crate::config::DownloadSettings;
use crate::fault::{Reason, fail};
use crate::host::files_if_present;
use crate::host::hooks::{self, Point};
use crate::image::{self, Format, Opened};
use crate::install::Keys;
use crate::net;
use crate::release::{BoardNames, Digest, Spec};
use crate::slot::Device;
use crate::source::{Attempt, Location, Origin, read_catalog};
use crate::wait::Task;

/// How long the catalog's server may hold up the gates.
const CATALOG_TIMEOUT: Duration = Duration::from_secs(15);

/// The way by which this `run` learns of updates.
pub struct UpdateSource<'a> {
    /// This is set if the cluster asked for the running image.
    pub cluster: Option<(&'a Client, &'a Node)>,
    /// This is set if `run` was given `--from`.
    pub from: Option<&'a Location>,
}

/// Turns an error of [`check`] into a failure of this gate.
pub fn failure(error: &anyhow::Error) -> GateFailure {
    GateFailure {
        why: Why::CannotUpdate,
        message: format!("The next update would fail: {error:#}"),
    }
}

/// Fails if the running image, whose `record` this is, could not install another. An image that
/// a person has rolled back to always passes.
pub fn check(board: &Board, record: &Record, source: UpdateSource) -> Result<()> {
    let running = board.boot.running;
    let Some(running) = running.filter(|_| record.by != Some(Requester::Rollback)) else {
        return Ok(());
    };
    board.store.check_fit_for_update()?;
    board.check_no_overlap(running.other())?;
    let spare = board.layout.device(running.other())?;
    Device::check_writable(spare)?;
    image::check_capacity(record.size.unwrap_or(0), &Device::open(spare)?)?;
    let keys = Keys::of(board)?;
    for point in [Point::PreInstall, Point::PreReboot, Point::PostConfirm] {
        hooks::check_can_run(&board.host, point)?;
    }
    if !matches!(record.by, Some(Requester::Cluster | Requester::File)) {
        return Ok(());
    }
    check_etcd_is_kept(board)?;
    net::check_settings(&board.config.download)?;
    if let Some(from) = source.from.filter(|from| !from.is_trusted()) {
        keys.check_protects(Some(&from.to_string()))?;
    }
    if let Some((client, node)) = source.cluster {
        check_may_follow_upgrades(client, &board.config.cluster.namespace)
            .context("check cluster.kubeconfig and cluster.namespace")?;
        if let Some(kubeadm) = board.clients.kubeadm() {
            kubeadm.check_configuration(node.is_control_plane())?;
        }
    }
    check_name(board, record, source)
}

/// Refuses a board whose etcd keeps its data in a slot, which the next image does not see and
/// the one after it overwrites.
pub fn check_etcd_is_kept(board: &Board) -> Result<()> {
    let folder = board.host.path("/var/lib/etcd");
    let is_in_use = files_if_present(&folder).is_ok_and(|files| !files.is_empty());
    if is_in_use && board.is_inside_a_slot(&folder) {
        fail!(
            SlotUnusable,
            "etcd's data in {} is inside a slot, so an update would lose it; move it to the data \
             partition, and leave a symlink or a bind mount",
            folder.display()
        );
    }
    Ok(())
}

/// Fails if the running image was published for a board name that it does not give this board.
/// Only the catalog says which name that was. A catalog that cannot be read now is no fault of
/// the image's, and the board can still be sent an image that names no board.
fn check_name(board: &Board, record: &Record, source: UpdateSource) -> Result<()> {
    let upgrades = source
        .cluster
        .map(|(client, _)| client.list::<Upgrade>(Upgrade::COLLECTION));
    let mut upgrades = upgrades.into_iter().flatten().flat_map(|all| all.items);
    let asked = upgrades.find(|upgrade| Some(upgrade.tag) == record.upgrade);
    let from = source.from.filter(|from| !from.is_pipe()).cloned();
    let (names, settings, digest) = (board.names(), board.config.download.clone(), record.digest);
    let look_up = move || {
        let (spec, origin) = match (asked, &from) {
            (Some(Upgrade { spec: Ok(spec), .. }), _) => (Spec::clone(&spec), Origin::Cluster),
            (_, Some(from)) => {
                let spec = Spec::from_document(&from.read_text(&settings)?)?;
                (spec, Origin::of_document(from, String::new()))
            }
            _ => return Ok(None),
        };
        foreign_name(&spec, &origin, digest, &names, &settings)
    };
    let answer = Task::spawn(look_up).wait(CATALOG_TIMEOUT).ok().flatten();
    let name = answer.and_then(Result::ok).flatten();
    board.names().check(name.as_deref())
}

/// Returns the name that the image with this digest is bound to, unless it is one of `names`.
/// A name that only the catalog gives can be edited away, unlike one in a signature or a header.
fn foreign_name(
    spec: &Spec,
    origin: &Origin,
    digest: Option<Digest>,
    names: &BoardNames,
    settings: &DownloadSettings,
) -> Result<Option<String>> {
    let read = |location: &Location| match location.is_pipe() {
        true => Err(Reason::SourceUnavailable.error("a pipe is read only once")),
        false => location.read_text(settings),
    };
    let catalog = read_catalog(origin, &spec.catalog, read)?;
    let entries: Vec<_> = digest
        .iter()
        .flat_map(|&it| catalog.entries_of(it))
        .collect();
    let is_ours = entries
        .iter()
        .any(|it| names.accepts(it.compatible.as_deref()));
    let Some(entry) = entries.first().filter(|_| !is_ours) else {
        return Ok(None);
    };
    if entry.signature.is_some() {
        return Ok(entry.compatible.clone());
    }
    let (source, attempt) = (origin.locate(&entry.url)?, Attempt::default());
    let opened = Opened::new(&source, Format::Detected, settings, attempt, &mut |_| {})?;
    Ok(opened.board_name())
}
