//! What lasts as long as the `run` command, through all its passes.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use crate::cluster::Client;
use crate::host::lock::Presence;
use crate::source::Location;
use crate::update::Board;
use crate::update::desire::{Desire, Origin};
use crate::wait::Deadline;

const DEFAULT_WAIT: Duration = Duration::from_secs(2 * 60);

pub struct Options {
    pub watch: bool,
    pub wait: Option<Duration>,
    pub from: Option<Location>,
    pub reboot: bool,
    pub dry_run: bool,
}

pub struct Runner {
    pub options: Options,
    pub client: Arc<Client>,
    pub desire: Desire,
    presence: Option<Presence>,
}

impl Runner {
    pub fn new(board: &Board, options: Options) -> Result<Self> {
        let (config, client) = (&board.config, Arc::new(board.client()));
        let desire = Desire {
            origin: match options.from.clone() {
                Some(location) => Origin::Document {
                    location,
                    piped: Arc::default(),
                },
                None => Origin::Cluster(client.clone()),
            },
            download: config.download.clone(),
            board_name: config.compatible.clone(),
            host_name: config
                .cluster
                .node_name
                .clone()
                .unwrap_or_else(|| board.host.name()),
            has_kubeadm: board.kubeadm().is_some(),
            lookout: Arc::default(),
        };
        let mut runner = Self {
            options,
            client,
            desire,
            presence: None,
        };
        runner.announce(board)?;
        Ok(runner)
    }

    /// Keeps a second `run` out, for this boot.
    pub fn announce(&mut self, board: &Board) -> Result<()> {
        self.presence = None;
        if !self.options.dry_run {
            self.presence = Some(Presence::announce(&board.runtime_file("run.lock"), "run")?);
        }
        Ok(())
    }

    /// What a second `run` is told.
    pub fn describe(&self, activity: &str) {
        self.presence
            .iter()
            .for_each(|presence| presence.describe(activity));
    }

    /// Each wait for the cluster may take as long as `--wait`.
    pub fn deadline(&self) -> Deadline {
        Deadline::after(self.options.wait.unwrap_or(DEFAULT_WAIT))
    }
}
