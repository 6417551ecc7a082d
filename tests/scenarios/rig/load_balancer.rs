//! A real HAProxy in front of the apiserver, in TCP mode, as kubeadm recommends for a control
//! plane.

use std::fs;
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::process::Command;

use super::{Board, Cluster, Running};

/// An HAProxy that forwards connections to one apiserver until it is dropped.
pub struct LoadBalancer {
    /// The apiserver's `HOST:PORT`.
    apiserver: String,
    /// The `HOST:PORT` on which HAProxy listens.
    address: String,
    _haproxy: Running,
}

impl LoadBalancer {
    /// The timeout in kubeadm's recommended configuration.
    pub const KUBEADM_TIMEOUT: &str = "35s";

    /// Starts an HAProxy that cuts each connection which has been silent for `timeout`.
    pub fn start(cluster: &Cluster, timeout: &str) -> Self {
        let port = fs::read_to_string(cluster.path("port")).unwrap();
        let apiserver = format!("127.0.0.1:{}", port.trim());
        let config = format!(
            "global
                maxconn 2000
            listen apiserver
                bind fd@0
                mode tcp
                timeout connect 5s
                timeout client {timeout}
                timeout server {timeout}
                server only {apiserver}\n"
        );
        let file = cluster.path("haproxy.cfg");
        fs::write(&file, config).unwrap();
        // HAProxy inherits a socket that listens already, so no other test can take its port.
        let socket = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = socket.local_addr().unwrap().to_string();
        let mut command = Command::new("haproxy");
        command.args(["-f", &file]).stdin(OwnedFd::from(socket));
        Self {
            apiserver,
            address,
            _haproxy: Running::start(&mut command),
        }
    }

    /// Points the kubeconfig of a board that has joined the cluster at this load balancer.
    pub fn serve(&self, board: &Board) {
        let name = "etc/kubernetes/kubelet.conf";
        let kubeconfig = board.text(name);
        assert!(kubeconfig.contains(&self.apiserver));
        board.write(name, kubeconfig.replace(&self.apiserver, &self.address));
    }
}
