//! What an OSUpgrade would do to a cluster. It only reads.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use log::warn;
use ureq::http::StatusCode;

use super::budget::Budget;
use super::forecast::forecast;
use super::member::Outlook;
use super::snapshot::Snapshot;
use crate::cluster::{Client, Lock, Node, Pod, ProgressPhase, Upgrade};
use crate::config::{self, DownloadSettings};
use crate::fault::{Cause, Reason, fail};
use crate::host::Host;
use crate::image::{Expected, Format, Observer, Opened, Stream};
use crate::kubeadm::KubeadmConfig;
use crate::release::{CatalogEntry, Spec, Version};
use crate::rollout::Ending;
use crate::source::{Attempt, Location, Origin, read_catalog};
use crate::text::Tree;

pub struct Plan {
    pub name: String,
    pub spec: Arc<Spec>,
    pub target: Option<Version>,
    pub nodes: Vec<Outlook>,
    pub obstacles: Vec<Obstacle>,
}

pub struct Obstacle {
    pub cause: Cause,
    /// None if it is about the whole rollout.
    pub nodes: Vec<String>,
}

/// `file` is the text of an OSUpgrade, which may stand among other objects.
pub fn plan(file: &str, client: &Client, host: &Host, settings: &DownloadSettings) -> Result<Plan> {
    let document = &upgrade_in(file)?;
    let spec = Arc::new(Spec::from_tree(document)?);
    let mut plan = Plan {
        name: name_in(document)?,
        spec: spec.clone(),
        target: None,
        nodes: Vec::new(),
        obstacles: Vec::new(),
    };
    let nodes = client.list::<Node>(Node::COLLECTION)?.items;
    let selected = nodes
        .iter()
        .filter(|node| spec.node_selector.matches(&node.labels));
    let pods_of = |node: &Node| {
        Ok((
            node.name.clone(),
            client.list::<Pod>(&Pod::on(&node.name))?.items,
        ))
    };
    let pods = selected.map(pods_of).collect::<Result<HashMap<_, _>>>()?;
    if pods.is_empty() {
        plan.stop(
            Reason::NotSelected.cause("the nodeSelector matches no node"),
            None,
        );
    }
    let (mut others, mut locks) = (Vec::<Upgrade>::new(), Vec::new());
    if client
        .get(&format!("{}?limit=1", Upgrade::COLLECTION))?
        .status
        == StatusCode::NOT_FOUND
    {
        let why = "the cluster lacks the CRDs; run `slotup manifests | kubectl apply -f -`";
        plan.stop(Reason::ApiserverUnavailable.cause(why), None);
    } else {
        (others, locks) = (
            client.list(Upgrade::COLLECTION)?.items,
            client.list(Lock::COLLECTION)?.items,
        );
    }
    plan.check_spec(host);
    let catalog = match read_catalog(&Origin::Cluster, &spec.catalog, |url| {
        url.read_text(settings)
    }) {
        Ok(catalog) => Arc::new(catalog),
        Err(error) => {
            plan.stop(error.into(), None);
            return Ok(plan);
        }
    };
    plan.target = catalog.resolve(&spec.version).ok();

    // An object that is applied again keeps its age, its UID and so its halts.
    let same = others
        .iter()
        .position(|other| other.name == plan.name && !other.is_deleted);
    let new = || Upgrade {
        name: plan.name.clone(),
        // As text, this sorts after every date.
        created: "later than any".into(),
        ..Upgrade::of(Err(String::new()))
    };
    let upgrade = same.map_or_else(new, |at| others.remove(at));
    let budgets = client.list(Budget::COLLECTION)?.items;
    let all_pods = pods.values().flatten().filter(|_| spec.drain.enabled);
    for pod in all_pods.filter(|pod| !pod.is_node_bound) {
        if let Some(why) = Budget::refusal(&budgets, pod)
            && Budget::lasting_refusal(&budgets, pod).is_none()
        {
            warn!("{why}; a drain would wait for that to change");
        }
    }
    let outlooks = forecast(Snapshot {
        upgrade,
        spec,
        catalog,
        others,
        nodes,
        locks,
        pods,
        budgets,
        kubeadm: KubeadmConfig::get(client, false)?,
    });
    let (mut asked, listed_in) = (
        Vec::new(),
        Origin::Cluster.locate_catalog(&plan.spec.catalog)?,
    );
    for outlook in &outlooks {
        for image in &outlook.path {
            if !asked.contains(&image)
                && let Err(error) = ask_for(image, listed_in.as_ref(), settings)
            {
                plan.stop(
                    error
                        .context(format!("the image of {}", image.version))
                        .into(),
                    None,
                );
            }
            asked.extend(Some(image).filter(|image| !asked.contains(image)));
        }
        match &outlook.end {
            Ending::Failed(cause) => plan.stop(cause.clone(), Some(&outlook.node)),
            Ending::Fine(ProgressPhase::Pending, reason, why) => plan.stop(
                reason.unwrap_or(Reason::Error).cause(why),
                Some(&outlook.node),
            ),
            Ending::Fine(..) => {}
        }
    }
    plan.nodes = outlooks;
    Ok(plan)
}

impl Plan {
    /// Nodes that are stopped by the same thing share an obstacle.
    fn stop(&mut self, cause: Cause, node: Option<&str>) {
        let nodes = node.map(String::from);
        match self.obstacles.iter_mut().find(|old| old.cause == cause) {
            Some(old) => old.nodes.extend(nodes),
            None => self.obstacles.push(Obstacle {
                cause,
                nodes: nodes.into_iter().collect(),
            }),
        }
    }

    /// What the forecast leaves out.
    fn check_spec(&mut self, host: &Host) {
        let spec = self.spec.clone();
        if spec.paused {
            self.stop(Reason::Paused.cause("the OSUpgrade is paused"), None);
        }
        if spec
            .window
            .as_ref()
            .is_some_and(|window| window.duration.0.is_zero())
        {
            self.stop(Reason::OutsideWindow.cause("window.duration is zero"), None);
        }
        if let Some(name) = spec.window.as_ref().and_then(|window| window.zone_name())
            && let Err(why) = host.zone(name).rules()
        {
            let why = format!("this machine does not know the time zone {name}: {why}");
            self.stop(Reason::OutsideWindow.cause(why), None);
        }
    }
}

/// Returns the file's one OSUpgrade. A single object of another kind is left for its own error.
fn upgrade_in(file: &str) -> Result<Tree> {
    let mut objects = Vec::new();
    for document in Tree::parse_all(file)? {
        match document.get("kind").is("List")? {
            true => objects.extend(document.get("items").items()?),
            false => objects.push(document),
        }
    }
    if objects.len() > 1 {
        objects.retain(|object| object.get("kind").is("OSUpgrade").unwrap_or(false));
        let count = objects.len();
        ensure!(count == 1, "it holds {count} OSUpgrades, and not one");
    }
    Ok(objects.pop().unwrap_or_default())
}

fn name_in(document: &Tree) -> Result<String> {
    let name: String = document.get("metadata").get("name").required()?;
    config::check_object_name(&name).context("metadata.name")?;
    Ok(name)
}

/// Fetches as much as a board would before it touches its slot.
fn ask_for(
    image: &CatalogEntry,
    catalog: Option<&Location>,
    settings: &DownloadSettings,
) -> Result<()> {
    // The nodes name a URL that is not one.
    let Ok(location) = Origin::Cluster.locate(&image.url) else {
        return Ok(());
    };
    let observer: Observer = &mut |_| {};
    let opened = Opened::new(
        &location,
        Format::Detected,
        settings,
        Attempt::default(),
        observer,
    )?;
    let is_signed =
        image.signature.is_some() || opened.label().is_some_and(|it| it.signature.is_some());
    if let Some(catalog) = catalog.filter(|it| !it.is_trusted() && !is_signed) {
        fail!(
            UntrustedChecksum,
            "it is not signed, and its checksum comes from {catalog} without TLS; use https or an \
             inline catalog, or sign it"
        );
    }
    let expected = Expected {
        digest: Some(image.checksum),
        size: image.size,
    };
    opened
        .label()
        .map_or(Ok(()), |label| expected.check_digest(label))?;
    let mut stream = Stream::new(opened, None, observer)?;
    expected.check_start(&mut stream, None).map(drop)
}
