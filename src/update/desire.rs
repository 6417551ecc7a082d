//! Which OSUpgrade applies to this board, and which image comes next.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};

use super::lookout::Lookout;
use crate::boot::{Record, Requester, SlotState, State, Wish};
use crate::cluster::{Client, Node, Spec, Upgrade};
use crate::config;
use crate::fault::{Because, Reason, fail};
use crate::net::Url;
use crate::release::{Catalog, Image, Installed, Kubernetes, Plan, Tag, Version};
use crate::source::Location;
use crate::wait::TICK;

/// How often a `--from` document is read again.
const FILE_INTERVAL: Duration = Duration::from_secs(5);
const URL_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub enum Origin {
    Cluster(Arc<Client>),
    /// `--from`. The document is read once if it comes from a pipe.
    Document {
        location: Location,
        piped: Arc<OnceLock<String>>,
    },
}

/// Where desires come from, and the facts of this board that they meet.
#[derive(Clone)]
pub struct Desire {
    pub origin: Origin,
    pub download: config::Download,
    pub board_name: Option<String>,
    pub host_name: String,
    pub has_kubeadm: bool,
    /// Started by the first that needs it.
    pub lookout: Arc<OnceLock<Lookout>>,
}

/// The OSUpgrades that select this node.
#[derive(Default)]
pub struct Assignment {
    /// Of the one that counts, if any selects the node.
    pub spec: Option<Spec>,
    pub node: Option<Node>,
    pub upgrade: Option<Upgrade>,
    pub superseded: Vec<Upgrade>,
    /// Those that do not select the node.
    pub elsewhere: Vec<Upgrade>,
    /// Why there is an `upgrade` but no `spec`.
    pub flaw: Option<String>,
}

impl Assignment {
    pub fn tag(&self) -> Option<Tag> {
        self.upgrade.as_ref().map(Upgrade::tag)
    }

    pub fn is_same(&self, other: &Self) -> bool {
        (self.tag(), &self.spec) == (other.tag(), &other.spec)
    }
}

pub struct Course {
    pub target: Version,
    pub plan: Plan,
    /// Of the running image.
    pub kubernetes: Kubernetes,
    pub wish: Wish,
    /// Of the image that `wish` asks for.
    pub source: Option<Location>,
}

impl Desire {
    pub fn assignment(&self) -> Result<Assignment> {
        match &self.origin {
            Origin::Cluster(client) => {
                let node = Node::get(client)?;
                let (mut superseded, elsewhere) = Upgrade::selecting(client, &node.labels)?;
                let upgrade = superseded.pop();
                let spec = upgrade.as_ref().map(Upgrade::spec).transpose();
                Ok(Assignment {
                    flaw: spec.as_ref().err().map(|error| format!("{error:#}")),
                    spec: spec.unwrap_or(None),
                    node: Some(node),
                    upgrade,
                    superseded,
                    elsewhere,
                })
            }
            Origin::Document { location, piped } => {
                let text = self.read_document(location, piped)?;
                let spec = Spec::from_document(&text)
                    .with_context(|| location.to_string())
                    .because(Reason::InvalidSpec)?;
                let labels = [("kubernetes.io/hostname".into(), self.host_name.clone())];
                Ok(Assignment {
                    spec: spec.node_selector.matches(&labels.into()).then_some(spec),
                    ..Assignment::default()
                })
            }
        }
    }

    pub fn course(&self, spec: &Spec, upgrade: Option<Tag>, state: &State) -> Result<Course> {
        let mut is_from_network = false;
        let catalog = match (&spec.catalog.inline, &spec.catalog.url) {
            (Some(inline), None) => Catalog::parse(inline).context("catalog.inline")?,
            (None, Some(url)) => {
                let location = self
                    .locate(url)
                    .context("catalog.url")
                    .because(Reason::InvalidSpec)?;
                is_from_network = matches!(location, Location::Url(_));
                Catalog::parse(&self.read(&location)?).with_context(|| location.to_string())?
            }
            _ => fail!(InvalidSpec, "the catalog needs either `inline` or `url`"),
        };
        let target = catalog.resolve(&spec.version)?;
        let installed = self.installed(state)?;
        let plan = catalog.plan(&installed, &target, spec.allow_downgrade)?;
        let kubernetes = catalog.kubernetes_of(&installed);
        let uses_kubeadm = self.has_kubeadm && matches!(self.origin, Origin::Cluster(_));
        let (mut wish, mut source) = (Wish::Nothing, None);
        if let Plan::Path(path) = &plan {
            if uses_kubeadm {
                check_steps(kubernetes, path)?;
            }
            // A later step's bad URL is better found before the first reboot.
            for image in path.iter().rev() {
                let located = match is_from_network {
                    true => image.url.trim().parse().map(Location::Url),
                    false => self.locate(&image.url),
                };
                let located = located.with_context(|| format!("the url of {}", image.version));
                source = Some(located.because(Reason::InvalidCatalog)?);
                let request = Record {
                    owes_kubeadm: uses_kubeadm
                        && (image.kubernetes() != kubernetes || state.owes_kubeadm()),
                    ..self.request(image, spec, upgrade)
                };
                wish = Wish::Install {
                    request: request.into(),
                    paused: spec.paused,
                };
            }
        }
        Ok(Course {
            target,
            plan,
            kubernetes,
            wish,
            source,
        })
    }

    pub fn lookout(&self) -> &Lookout {
        self.lookout.get_or_init(|| match self.origin.clone() {
            Origin::Cluster(client) => Lookout::on_cluster(client),
            Origin::Document { location, piped } => {
                let interval = if matches!(location, Location::Url(_)) {
                    URL_INTERVAL
                } else {
                    FILE_INTERVAL
                };
                let desire = Self {
                    lookout: Arc::default(),
                    ..self.clone()
                };
                Lookout::on_document(interval, move || desire.read_document(&location, &piped))
            }
        })
    }

    /// Of the lookout, without starting one.
    pub fn revision(&self) -> u64 {
        self.lookout.get().map_or(0, Lookout::revision)
    }

    /// Raises the returned flag once the OSUpgrade no longer wants `source`
    /// written now. It stops looking when the flag is dropped.
    pub fn watch(
        &self,
        known: &Assignment,
        mut revision: u64,
        course: &Course,
        state: &State,
    ) -> Arc<AtomicBool> {
        let changed = Arc::new(AtomicBool::new(false));
        let flag = Arc::downgrade(&changed);
        let (desire, state, mut known) = (self.clone(), state.clone(), known.spec.clone());
        let work = |course: &Course| match &course.wish {
            Wish::Install {
                request,
                paused: false,
            } => Some((request.digest, course.source.clone())),
            _ => None,
        };
        let begun = work(course);
        thread::spawn(move || {
            loop {
                thread::sleep(10 * TICK);
                let Some(flag) = flag.upgrade() else { return };
                let latest = desire.lookout().revision();
                let Some(Ok(now)) = (latest != revision).then(|| desire.assignment()) else {
                    continue;
                };
                revision = latest;
                if now.spec != known {
                    let course = now
                        .spec
                        .as_ref()
                        .map(|spec| desire.course(spec, None, &state));
                    flag.fetch_or(
                        course.and_then(|course| work(&course.ok()?)) != begun,
                        Relaxed,
                    );
                    known = now.spec;
                }
            }
        });
        changed
    }

    fn installed(&self, state: &State) -> Result<Installed> {
        let Some(version) = state.running_version() else {
            fail!(
                UnknownVersion,
                "the running version is unknown: IMAGE_VERSION in /etc/os-release, or without \
                 one VERSION_ID, is not of the form X.Y.Z; `slotup install` needs no version \
                 there"
            );
        };
        let record = state.running_record();
        Ok(Installed {
            version,
            digest: record.and_then(|record| record.digest),
            kubernetes: record.and_then(|record| record.kubernetes),
            board: self.board_name.clone(),
        })
    }

    fn request(&self, image: &Image, spec: &Spec, upgrade: Option<Tag>) -> Record {
        Record {
            version: Some(image.version.clone()),
            digest: Some(image.checksum),
            size: image.size(),
            kubernetes: Some(image.kubernetes())
                .filter(|&inside| inside != image.version.kubernetes()),
            by: Some(match self.origin {
                Origin::Cluster(_) => Requester::Cluster,
                Origin::Document { .. } => Requester::File,
            }),
            upgrade,
            nonce: Some(Tag::of(&spec.retry_nonce)),
            ..Record::new(SlotState::Writing)
        }
    }

    /// Only a document on this board may name files, which are then relative
    /// to it. Whatever came over the network names http(s) URLs alone.
    fn locate(&self, url: &str) -> Result<Location> {
        let document = match &self.origin {
            Origin::Document {
                location: Location::File(path),
                ..
            } => path,
            Origin::Document {
                location: Location::Stdin,
                ..
            } => Path::new(""),
            _ => return url.trim().parse::<Url>().map(Location::Url),
        };
        Ok(match url.trim().parse()? {
            Location::Stdin => anyhow::bail!("\"-\" is neither a file nor a URL"),
            Location::File(path) => Location::File(document.with_file_name(path)),
            url => url,
        })
    }

    fn read_document(&self, location: &Location, piped: &OnceLock<String>) -> Result<String> {
        let text = piped
            .get()
            .cloned()
            .map_or_else(|| self.read(location), Ok)?;
        if matches!(location, Location::Stdin)
            || matches!(location, Location::File(path) if !path.is_file())
        {
            piped.get_or_init(|| text.clone());
        }
        Ok(text)
    }

    fn read(&self, location: &Location) -> Result<String> {
        location.read_text(&self.download)
    }
}

/// kubeadm would refuse only after the reboot, when it is too late.
fn check_steps(mut from: Kubernetes, path: &[Image]) -> Result<()> {
    for image in path {
        let to = image.kubernetes();
        if !(0..=1).contains(&to.minor.ahead_of(from.minor)) {
            fail!(
                NoUpgradePath,
                "{} would take Kubernetes from {} to {}, and kubeadm can neither skip a minor nor go back one",
                image.version,
                from.minor,
                to.minor
            );
        }
        from = to;
    }
    Ok(())
}
