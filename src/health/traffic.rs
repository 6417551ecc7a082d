//! Probes the pod network, by opening TCP connections from inside the pause pod.
//!
//! The pause pod has no program that could do this, so one of slotup's threads enters the pod's
//! network namespace. Nothing is sent over a connection.

use std::fs::{self, File};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::cluster::{Baseline, Client, Endpoint, pause_pod};
use crate::host::{Host, visible_files};
use crate::wait::{self, Deadline};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// The baseline looks this long for a pod that answers, since the drain has just moved some.
const LONGEST_SEARCH: Duration = Duration::from_secs(20);
const BETWEEN_SEARCHES: Duration = Duration::from_secs(4);

/// Why the gate could not try a pod on another node.
pub const NO_OTHER_POD: &str = "traffic to another node (no pod of a Service answered there)";

/// The network of a pause pod that is running.
pub struct PodNetwork {
    /// The folder in `/proc` of the pod's process.
    process: PathBuf,
    /// The address of the apiserver's Service, which the kubelet gives to every container.
    service: Option<SocketAddr>,
}

impl PodNetwork {
    /// Looks for the process of the pause pod that has this `name`.
    pub fn find(host: &Host, name: &str) -> Option<Self> {
        let processes = visible_files(&host.path("/proc")).unwrap_or_default();
        processes.into_iter().find_map(|process| {
            let environment = fs::read_to_string(process.join("environ")).ok()?;
            let value = |key: &str| {
                let mut all = environment.split('\0');
                all.find_map(|entry| entry.strip_prefix(key)?.strip_prefix('='))
            };
            let service = || {
                let ip = value("KUBERNETES_SERVICE_HOST")?.parse().ok()?;
                Some(SocketAddr::new(
                    ip,
                    value("KUBERNETES_SERVICE_PORT")?.parse().ok()?,
                ))
            };
            (value(pause_pod::NAME_VARIABLE)? == name).then(|| Self {
                process,
                service: service(),
            })
        })
    }

    /// Notes in the `baseline` what the pod can reach. Returns the checks that a new image is
    /// spared because they do not pass now, each with its cause.
    pub fn survey(
        &self,
        client: &Client,
        node: &str,
        baseline: &mut Baseline,
    ) -> Result<Vec<String>> {
        let mut skipped = Vec::new();
        match self.connect_to_service() {
            Ok(()) => baseline.reaches_service = true,
            Err(error) => skipped.push(format!("traffic to a Service ({error:#})")),
        }
        let deadline = Deadline::after(LONGEST_SEARCH);
        while baseline.reaches_pod_of.is_none() && !deadline.has_passed() {
            let Some(endpoints) = Endpoint::search(client, node)? else {
                let cause = "the node may not list EndpointSlices; apply `slotup manifests` again";
                skipped.push(format!("traffic to another node ({cause})"));
                return Ok(skipped);
            };
            baseline.reaches_pod_of = self.first_answering(client, endpoints, deadline)?;
            if baseline.reaches_pod_of.is_none() {
                wait::sleep(BETWEEN_SEARCHES)?;
            }
        }
        skipped.extend(
            baseline
                .reaches_pod_of
                .is_none()
                .then(|| NO_OTHER_POD.into()),
        );
        Ok(skipped)
    }

    /// Fails unless the pod reaches what the `baseline` did. Returns `false` if the pod on another
    /// node has gone since, and no other answers in its place.
    pub fn check(&self, client: &Client, node: &str, baseline: &Baseline) -> Result<bool> {
        const BEFORE: &str = "although it could before the update";
        if baseline.reaches_service {
            let connected = self.connect_to_service();
            connected.with_context(|| {
                format!("a pod cannot reach the Service default/kubernetes, {BEFORE}")
            })?;
        }
        let Some(service) = &baseline.reaches_pod_of else {
            return Ok(true);
        };
        let mut failure = None;
        for Endpoint { node, address, .. } in Endpoint::of_service(client, service, node)? {
            match self.connect(address) {
                Ok(()) => return Ok(true),
                Err(error) => {
                    failure = Some(error.context(format!(
                        "a pod cannot reach a pod of {service} on {node}, {BEFORE}"
                    )))
                }
            }
        }
        if let Some(error) = failure {
            return Err(error);
        }
        let others = Endpoint::search(client, node)?.unwrap_or_default();
        Ok(self
            .first_answering(client, others, Deadline::after(LONGEST_SEARCH))?
            .is_some())
    }

    /// Returns the Service of the first of these `endpoints` that answers over the pod network.
    fn first_answering(
        &self,
        client: &Client,
        endpoints: Vec<Endpoint>,
        deadline: Deadline,
    ) -> Result<Option<String>> {
        for endpoint in endpoints.into_iter().take_while(|_| !deadline.has_passed()) {
            wait::check_cancelled()?;
            if self.connect(endpoint.address).is_ok() && endpoint.is_on_pod_network(client)? {
                return Ok(Some(endpoint.service));
            }
        }
        Ok(None)
    }

    fn connect_to_service(&self) -> Result<()> {
        self.connect(self.service.context("the pod was told of no Service")?)
    }

    /// The connection is made on a thread of its own, which ends inside the pod's namespace.
    fn connect(&self, address: SocketAddr) -> Result<()> {
        let inside = || {
            let enter = |namespace: File| {
                Ok(move_into_link_name_space(
                    namespace.as_fd(),
                    Some(LinkNameSpaceType::Network),
                )?)
            };
            let entered = File::open(self.process.join("ns/net")).and_then(enter);
            entered.context("cannot enter the pod's network")?;
            let connected = TcpStream::connect_timeout(&address, CONNECT_TIMEOUT);
            connected.map(drop).with_context(|| address.to_string())
        };
        let joined = thread::scope(|scope| scope.spawn(inside).join());
        joined.map_err(|_| anyhow!("a thread has died"))?
    }
}
