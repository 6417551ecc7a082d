//! Which OSUpgrade applies to this board, and which image comes next.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};

use super::decide::Wish;
use super::record::{Record, Requester, SlotState};
use super::state::State;
use crate::cluster::{Client, Node, Spec, Upgrade};
use crate::config;
use crate::fault::{Because, Reason, fail};
use crate::image::Location;
use crate::net::{Url, Web};
use crate::release::{Catalog, Image, Installed, Plan, Tag, Version};
use crate::text;

/// How often the OSUpgrade is read again while an image is being written.
const RECHECK_INTERVAL: Duration = Duration::from_secs(10);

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
                let text = piped
                    .get()
                    .cloned()
                    .map_or_else(|| self.read(location), Ok)?;
                if matches!(location, Location::Stdin)
                    || matches!(location, Location::File(path) if !path.is_file())
                {
                    piped.get_or_init(|| text.clone());
                }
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
        if spec.window.is_some() {
            fail!(
                InvalidSpec,
                "this slotup cannot keep to a `window`, so it starts no update"
            );
        }
        let catalog = Catalog::parse(&match (&spec.catalog.inline, &spec.catalog.url) {
            (Some(inline), None) => inline.clone(),
            (None, Some(url)) => self.read(
                &self
                    .locate(url)
                    .context("catalog.url")
                    .because(Reason::InvalidSpec)?,
            )?,
            _ => fail!(InvalidSpec, "the catalog needs either `inline` or `url`"),
        })?;
        let target = catalog.resolve(&spec.version)?;
        let plan = catalog.plan(&self.installed(state)?, &target, spec.allow_downgrade)?;
        let (mut wish, mut source) = (Wish::Nothing, None);
        if let Plan::Path(path) = &plan {
            // A later step's bad URL is better found before the first reboot.
            for image in path.iter().rev() {
                let located = self
                    .locate(&image.url)
                    .with_context(|| format!("the url of {}", image.version));
                source = Some(located.because(Reason::InvalidCatalog)?);
                wish = Wish::Install {
                    request: self.request(image, spec, upgrade).into(),
                    paused: spec.paused,
                };
            }
        }
        Ok(Course {
            target,
            plan,
            wish,
            source,
        })
    }

    /// Raises the returned flag once the OSUpgrade no longer wants `source`
    /// written now. It stops looking when the flag is dropped.
    pub fn watch(&self, known: &Assignment, course: &Course, state: &State) -> Arc<AtomicBool> {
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
                thread::sleep(RECHECK_INTERVAL.mul_f64(0.5 + fastrand::f64() / 2.0));
                let Some(flag) = flag.upgrade() else { return };
                let Ok(now) = desire.assignment() else {
                    continue;
                };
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
            kubernetes: image
                .kubernetes
                .filter(|&minor| minor != image.version.minor()),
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

    fn read(&self, location: &Location) -> Result<String> {
        match location {
            Location::Url(url) => Web::fetch_text(url.clone(), &self.download),
            Location::File(path) => text::read_file(path).because(Reason::SourceUnavailable),
            Location::Stdin => text::read(std::io::stdin()),
        }
    }
}
