//! Works out what an OSUpgrade would do to a cluster. This only reads from the cluster.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use log::warn;
use ureq::http::StatusCode;

use super::budget::DisruptionBudget;
use super::fleet::Fleet;
use super::forecast::forecast;
use super::node::NodeForecast;
use super::snapshot::Snapshot;
use super::{listing, waits};
use crate::cluster::{Client, Lock, ProgressPhase, Upgrade};
use crate::config::{self, DownloadSettings};
use crate::fault::{Cause, Reason, fail};
use crate::host::Host;
use crate::image::{ExpectedImage, Format, Observer, OpenedImage, Stream};
use crate::kubeadm::KubeadmConfig;
use crate::release::{CatalogEntry, CatalogSource, Spec, Version};
use crate::rollout::Ending;
use crate::source::{Attempt, UpgradeOrigin, read_catalog};
use crate::text::Tree;

/// What an OSUpgrade would do to each node that it selects, and what would stop it.
pub struct Plan {
    /// The name of the OSUpgrade.
    pub name: String,
    pub spec: Arc<Spec>,
    /// The version that the nodes would end at, if the catalog could be read and has it.
    pub target: Option<Version>,
    pub nodes: Vec<NodeForecast>,
    pub obstacles: Vec<Obstacle>,
    /// The manifests that let the nodes read the objects of `waitFor`. It is empty if there are
    /// none.
    pub rbac: String,
}

/// One thing that would keep the rollout from finishing.
pub struct Obstacle {
    pub cause: Cause,
    /// The names of the nodes that it would stop. The list is empty if it concerns the whole
    /// rollout.
    pub nodes: Vec<String>,
}

/// Reads the cluster, the catalog and the first bytes of each image, and returns the plan. `file`
/// is the text of an OSUpgrade, which may stand among other objects.
pub fn plan(file: &str, client: &Client, host: &Host, settings: &DownloadSettings) -> Result<Plan> {
    let document = &upgrade_in(file)?;
    let spec = Arc::new(Spec::from_tree(document)?);
    let mut plan = Plan {
        name: name_in(document)?,
        spec: spec.clone(),
        target: None,
        nodes: Vec::new(),
        obstacles: Vec::new(),
        rbac: String::new(),
    };
    let nodes = listing::nodes(client)?;
    let selected: Vec<_> = nodes
        .iter()
        .filter(|node| spec.node_selector.matches(&node.labels))
        .collect();
    if selected.is_empty() {
        plan.add_obstacle(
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
        plan.add_obstacle(Reason::ApiserverUnavailable.cause(why), None);
    } else {
        (others, locks) = (
            client.list(Upgrade::COLLECTION)?.items,
            client.list(Lock::COLLECTION)?.items,
        );
    }
    plan.check_spec(host);
    waits::warn_of_old_binaries(&spec, &selected);
    match waits::rights_for(client, &plan.name, &spec.wait_for) {
        Ok(manifests) => plan.rbac = manifests,
        Err(cause) => plan.add_obstacle(cause, None),
    }
    let catalog = match read_catalog(&UpgradeOrigin::Cluster, &spec.catalog, |url| {
        url.read_text(settings)
    }) {
        Ok(catalog) => Arc::new(catalog),
        Err(error) => {
            plan.add_obstacle(error.into(), None);
            return Ok(plan);
        }
    };
    plan.target = catalog.resolve(&spec.version).ok();

    // An OSUpgrade that is applied again keeps its age and its UID, and therefore its halts.
    let same = others
        .iter()
        .position(|other| other.name == plan.name && !other.is_deleted);
    let new = || Upgrade {
        name: plan.name.clone(),
        // Creation times are compared as text, and this text sorts after every date.
        created: "later than any".into(),
        ..Upgrade::of(Err(String::new()))
    };
    let upgrade = same.map_or_else(new, |at| others.remove(at));
    let budgets = client.list(DisruptionBudget::COLLECTION)?.items;
    let mut pods = listing::pods(client, &selected, &budgets, &spec.drain)?;
    for node in &selected {
        waits::end_protected_pods(
            &spec,
            &node.name,
            pods.entry(node.name.clone()).or_default(),
        );
    }
    let all_pods = pods.values().flatten().filter(|_| spec.drain.enabled);
    for pod in all_pods.filter(|pod| !pod.is_node_bound) {
        if let Some(why) = DisruptionBudget::refusal(&budgets, pod)
            && DisruptionBudget::lasting_refusal(&budgets, pod).is_none()
        {
            warn!("{why}; a drain would wait for that to change");
        }
    }
    let forecasts = forecast(Snapshot {
        nodes: Fleet::new(nodes, &spec),
        upgrade,
        spec,
        catalog,
        others,
        locks,
        pods,
        budgets,
        kubeadm: KubeadmConfig::get(client, false)?,
    });
    let mut asked = Vec::new();
    for forecast in &forecasts {
        for image in &forecast.path {
            if !asked.contains(&image)
                && let Err(error) = check_image(image, &plan.spec.catalog, settings)
            {
                plan.add_obstacle(
                    error
                        .context(format!("the image of {}", image.version))
                        .into(),
                    None,
                );
            }
            asked.extend(Some(image).filter(|image| !asked.contains(image)));
        }
        match &forecast.end {
            Ending::Failed(cause) => plan.add_obstacle(cause.clone(), Some(&forecast.node)),
            Ending::Fine(ProgressPhase::Pending, reason, why) => plan.add_obstacle(
                reason.unwrap_or(Reason::Error).cause(why),
                Some(&forecast.node),
            ),
            Ending::Fine(..) => {}
        }
    }
    plan.nodes = forecasts;
    Ok(plan)
}

impl Plan {
    /// Records an obstacle for one node, or for the whole rollout. Nodes that are stopped by the
    /// same cause share an obstacle.
    fn add_obstacle(&mut self, cause: Cause, node: Option<&str>) {
        let nodes = node.map(String::from);
        match self.obstacles.iter_mut().find(|old| old.cause == cause) {
            Some(old) => old.nodes.extend(nodes),
            None => self.obstacles.push(Obstacle {
                cause,
                nodes: nodes.into_iter().collect(),
            }),
        }
    }

    /// Records the obstacles that the forecast leaves out: a pause, and a window that would never
    /// open.
    fn check_spec(&mut self, host: &Host) {
        let spec = self.spec.clone();
        if spec.paused {
            self.add_obstacle(Reason::Paused.cause("the OSUpgrade is paused"), None);
        }
        if spec
            .window
            .as_ref()
            .is_some_and(|window| window.duration.0.is_zero())
        {
            self.add_obstacle(
                Reason::OutsideWindow.cause("window.duration is zero, so the window never opens"),
                None,
            );
        }
        if let Some(name) = spec.window.as_ref().and_then(|window| window.zone_name())
            && let Err(why) = host.zone(name).rules()
        {
            let why = format!("this machine does not know the time zone {name}: {why}");
            self.add_obstacle(Reason::OutsideWindow.cause(why), None);
        }
    }
}

/// Returns the file's one OSUpgrade. If the file has a single object of another kind, it returns
/// that object, so that parsing it gives a better error.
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
        ensure!(
            count == 1,
            "it holds {count} OSUpgrades, and `plan` needs exactly one"
        );
    }
    Ok(objects.pop().unwrap_or_default())
}

fn name_in(document: &Tree) -> Result<String> {
    let name: String = document.get("metadata").get("name").required()?;
    config::check_object_name(&name).context("metadata.name")?;
    Ok(name)
}

/// Fetches and checks as much of an image as a board would before it touches its slot.
fn check_image(
    image: &CatalogEntry,
    catalog: &CatalogSource,
    settings: &DownloadSettings,
) -> Result<()> {
    // The forecast of each node reports a malformed URL, so it is not reported here too.
    let Ok(location) = UpgradeOrigin::Cluster.locate_listed(catalog, &image.url) else {
        return Ok(());
    };
    let observer: Observer = &mut |_| {};
    let opened = OpenedImage::new(
        &location,
        Format::Detected,
        settings,
        Attempt::default(),
        observer,
    )?;
    let is_signed = !image.signatures.is_empty()
        || opened
            .metadata()
            .is_some_and(|it| !it.signatures.is_empty());
    let catalog = UpgradeOrigin::Cluster.locate_catalog(catalog)?;
    if let Some(catalog) = catalog.filter(|it| !it.is_trusted() && !is_signed) {
        fail!(
            UntrustedChecksum,
            "it is not signed, and its checksum comes from {catalog} without TLS; use https or an \
             inline catalog, or sign it"
        );
    }
    let expected = ExpectedImage {
        digest: Some(image.checksum),
        size: image.size,
    };
    opened
        .metadata()
        .map_or(Ok(()), |metadata| expected.check_digest(metadata))?;
    let mut stream = Stream::new(opened, None, observer)?;
    expected.check_start(&mut stream, None).map(drop)
}
