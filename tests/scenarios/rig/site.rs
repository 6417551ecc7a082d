//! Simulates a company's site: a network namespace with no route to the outside, and the proxies
//! that run in it.

use std::fs;
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use nix::sched::{CloneFlags, unshare};
use tempfile::TempDir;

use super::{Running, eventually, tool, trixie};

/// A running Squid and a SOCKS proxy. Only Squid resolves `images.test`, `a.images.test` and
/// `host.sim`, all to 127.0.0.1. The proxies connect onwards from the addresses below, so a server
/// can tell from its peer's address which proxy a request has come through:
///
/// | Port | Is | Peer |
/// |---|---|---|
/// | 3128, 1080 | Squid | 127.0.0.2 |
/// | 3129 | Squid | 127.0.0.3 |
/// | 3130 | Squid, for the user `me` with the password `p@ss/:x` | 127.0.0.4 |
/// | 3131 | Squid behind TLS | 127.0.0.5 |
/// | 1081 | SOCKS 5 | 127.0.0.6 |
pub struct Proxies {
    folder: TempDir,
    _running: [Running; 2],
}

/// Moves this thread, and everything that it starts, to a new network namespace. This needs root.
pub fn isolate() {
    unshare(CloneFlags::CLONE_NEWNET).unwrap();
    tool("ip", &["link", "set", "lo", "up"]);
}

impl Proxies {
    /// Starts the proxies. Squid allows a tunnel only to `tls_port`, as it usually does only to
    /// 443.
    pub fn start(tls_port: u16) -> Self {
        // Squid drops its root privileges, so the folder has to be readable by everyone.
        let folder = TempDir::new().unwrap();
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
        let here = folder.path().display();
        let setup = r#"cd "$0"
            echo 127.0.0.1 images.test a.images.test host.sim localhost >hosts
            echo 'while read -r line; do
                if [ "$line" = "me p@ss/:x" ]; then echo OK; else echo ERR; fi
            done' >check
            openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=proxy -keyout key -out proxy.pem \
                -addext subjectAltName=IP:127.0.0.1
            chmod a+r *"#;
        tool("sh", &["-ec", setup, &here.to_string()]);
        let mut config = format!(
            "http_port 127.0.0.1:1080\n\
             https_port 127.0.0.1:3131 tls-cert={here}/proxy.pem tls-key={here}/key\n\
             http_port 127.0.0.1:3130\nhttp_port 127.0.0.1:3129\nhttp_port 127.0.0.1:3128\n"
        );
        for (peer, ports) in (2..).zip(["3128 1080", "3129", "3130", "3131"]) {
            config += &format!("acl via{peer} localport {ports}\n");
            config += &format!("tcp_outgoing_address 127.0.0.{peer} via{peer}\n");
        }
        config += &format!(
            "auth_param basic program /bin/sh {here}/check\nacl known proxy_auth REQUIRED\n\
             acl SSL_ports port {tls_port}\nhttp_access deny CONNECT !SSL_ports\n\
             http_access deny via4 !known\nhttp_access allow all\n\
             hosts_file {here}/hosts\ndns_nameservers 127.0.0.1\nvisible_hostname proxy\n\
             cache_effective_user nobody\npid_filename none\naccess_log none\n\
             cache_log /dev/null\nmime_table /dev/null\nicon_directory {here}\n\
             unlinkd_program /bin/true\nlogfile_daemon /bin/true\npinger_enable off\n"
        );
        let file = format!("{here}/squid.conf");
        fs::write(&file, config).unwrap();
        let name = format!("slotup{}", fastrand::u32(..));
        let squid = ["-N", "-d1", "-n", &name, "-f", &file];
        let socks = ["-i", "127.0.0.1", "-p", "1081", "-b", "127.0.0.6"];
        let mut running = [
            Running::start(Command::new(trixie("squid")).args(squid)),
            Running::start(Command::new("microsocks").args(socks)),
        ];
        eventually("the proxies listen", || {
            assert!(running[0].child.try_wait().unwrap().is_none());
            let listens = |port| TcpStream::connect(("127.0.0.1", port)).is_ok();
            [3128, 3131, 1081].into_iter().all(listens)
        });
        Self {
            folder,
            _running: running,
        }
    }

    /// Returns the path of the certificate that Squid presents on port 3131.
    pub fn certificate(&self) -> String {
        format!("{}/proxy.pem", self.folder.path().display())
    }
}

/// Clears the command's environment variables except for `PATH`, and sets these `variables`, which
/// are given as `A=1;B=2`.
pub fn with_only<'a>(command: &'a mut Command, variables: &str) -> &'a mut Command {
    let pairs = variables.split(';').filter_map(|pair| pair.split_once('='));
    let path = std::env::var_os("PATH").unwrap();
    command.env_clear().env("PATH", path).envs(pairs)
}
