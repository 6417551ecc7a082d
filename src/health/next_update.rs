//! The gate that checks that the image on trial could install the next image. If an image that
//! cannot do so were confirmed, only a person at the board could replace it.
//!
//! The gate assumes that the next image comes in the same way as this one did. It does not check
//! what an edit of the OSUpgrade can repair, such as a catalog on plain http or a missing time
//! zone.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};

use super::verdict::GateFailure;
use crate::board::Board;
use crate::boot::{Record, Requester, Why};
use crate::cluster::{Client, Node, Upgrade, check_may_follow_upgrades};
use crate::config::DownloadSettings;
use crate::fault::{Reason, fail};
use crate::host::files_if_present;
use crate::host::hooks::{self, HookPoint};
use crate::image::{self, Format, OpenedImage};
use crate::install::Keys;
use crate::kubeadm::ETCD_FOLDER;
use crate::net;
use crate::release::{BoardNames, Digest, Spec};
use crate::slot::{Device, SlotDevice};
use crate::source::{Attempt, Location, UpgradeOrigin, read_catalog};
use crate::wait::Task;

/// How long the catalog's server may hold up the gates.
const CATALOG_TIMEOUT: Duration = Duration::from_secs(15);

/// The place from which this `run` reads its OSUpgrade: the cluster, or the location in `--from`.
pub struct UpdateSource<'a> {
    /// The apiserver's client and this board's Node, if the cluster asked for the running image.
    pub cluster: Option<(&'a Client, &'a Node)>,
    /// The location of the OSUpgrade, if `run` was given `--from`.
    pub from: Option<&'a Location>,
}

/// Turns an error of [`check`] into a failure of this gate.
pub fn failure(error: &anyhow::Error) -> GateFailure {
    GateFailure {
        why: Why::CannotUpdate,
        message: format!("The next update would fail: {error:#}"),
    }
}

/// Fails if the running image could not install another one. `record` is the running slot's record.
/// An image that a person has rolled back to always passes.
pub fn check(board: &Board, record: &Record, source: UpdateSource) -> Result<()> {
    let running = board.boot.running;
    let Some(running) = running.filter(|_| record.by != Some(Requester::Rollback)) else {
        return Ok(());
    };
    board.store.check_fit_for_update()?;
    board.check_no_overlap(running.other())?;
    let spare = board.layout.devices_for(running.other(), &record.parts)?;
    for path in spare.others.iter().chain([&spare.root]) {
        Device::check_writable(path)?;
    }
    image::check_capacity(record.size.unwrap_or(0), &SlotDevice::open(&spare)?)?;
    if !record.had_no_data {
        board.check_data_is_mounted()?;
    }
    if let (Some(version), Some(minimum)) = (&record.version, &board.config.min_version)
        && version < minimum
    {
        fail!(
            InvalidConfig,
            "minVersion is {minimum}, which is higher than this image's own version {version}"
        );
    }
    let keys = Keys::of(board)?;
    for point in [
        HookPoint::PreInstall,
        HookPoint::PreDrain,
        HookPoint::PreReboot,
        HookPoint::PostConfirm,
    ] {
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
    if record.is_from_configuration {
        check_still_follows(board, source.from)?;
    }
    if let Some((client, node)) = source.cluster {
        check_may_follow_upgrades(client, &board.config.cluster.namespace)
            .context("check cluster.kubeconfig and cluster.namespace")?;
        if let Some(kubeadm) = board.clients.kubeadm() {
            kubeadm.check_configuration(node.is_control_plane())?;
        }
    }
    check_board_name(board, record, source)
}

/// Fails if a board that has followed the `from` of its configuration would now hear of no update.
/// A URL has to answer, just as the apiserver has to for a node in a cluster.
fn check_still_follows(board: &Board, from: Option<&Location>) -> Result<()> {
    let Some(from) = from.cloned() else {
        if !board.clients.apiserver().has_kubeconfig() {
            fail!(
                InvalidConfig,
                "the previous image followed a `from` in its configuration, and this one has \
                 neither that nor a kubeconfig"
            );
        }
        return Ok(());
    };
    if let Location::File(path) = &from {
        // The file itself may be absent between two updates.
        let folder = path.with_file_name(".");
        fs::read_dir(folder).with_context(|| format!("cannot read the folder of {from}"))?;
    } else if from.is_remote() {
        let (name, settings) = (from.to_string(), board.config.download.clone());
        let answer = Task::spawn(move || from.read_text(&settings)).wait(CATALOG_TIMEOUT)?;
        answer.with_context(|| format!("{name} does not answer"))??;
    }
    Ok(())
}

/// Fails if etcd keeps its data inside a slot. The next image would not see that data, and the
/// image after it would overwrite the data.
pub fn check_etcd_is_kept(board: &Board) -> Result<()> {
    let folder = board.host.path(ETCD_FOLDER);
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

/// Fails if the running image was published for a board name that it does not itself give to this
/// board. The next image for that name would then be refused.
///
/// Only the catalog says which name the image was published for. If the catalog cannot be read now,
/// the check passes: that is not the image's fault, and the board can still be sent an image that
/// names no board.
fn check_board_name(board: &Board, record: &Record, source: UpdateSource) -> Result<()> {
    let upgrades = source
        .cluster
        .map(|(client, _)| client.list::<Upgrade>(Upgrade::COLLECTION));
    let mut upgrades = upgrades.into_iter().flatten().flat_map(|all| all.items);
    let asked = upgrades.find(|upgrade| Some(upgrade.tag) == record.upgrade);
    let from = source.from.filter(|from| !from.is_pipe()).cloned();
    let (names, settings, digest) = (board.names(), board.config.download.clone(), record.digest);
    let look_up = move || {
        let (spec, origin) = match (asked, &from) {
            (Some(Upgrade { spec: Ok(spec), .. }), _) => {
                (Spec::clone(&spec), UpgradeOrigin::Cluster)
            }
            (_, Some(from)) => {
                let spec = Spec::to_follow(&from.read_text(&settings)?)?;
                (spec, UpgradeOrigin::of_document(from, String::new()))
            }
            _ => return Ok(None),
        };
        other_board_name(&spec, &origin, digest, &names, &settings)
    };
    let answer = Task::spawn(look_up).wait(CATALOG_TIMEOUT).ok().flatten();
    let name = answer.and_then(Result::ok).flatten();
    board.names().check(name.as_deref())
}

/// Returns the board name that the image with this `digest` is bound to, unless it is one of
/// `names`. Only a name in a signature or in a packed image's header binds the image. A name that
/// only the catalog gives can be removed by editing the catalog.
fn other_board_name(
    spec: &Spec,
    origin: &UpgradeOrigin,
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
    if !entry.signatures.is_empty() {
        return Ok(entry.compatible.clone());
    }
    let source = origin.locate_listed(&spec.catalog, &entry.url)?;
    let attempt = Attempt::default();
    let opened = OpenedImage::new(&source, Format::Detected, settings, attempt, &mut |_| {})?;
    Ok(opened.board_name())
}
