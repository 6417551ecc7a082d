//! An OCI registry for the scenarios. It is the real docker-registry on loopback, and the real oras
//! pushes files to it.

use std::fs;
use std::process::Command;
use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Running, Server, tool};

/// The only login that the registry accepts, as `user:password`.
pub const LOGIN: &str = "me:p@ss:word";
/// [`LOGIN`] as a line of an htpasswd file.
const HTPASSWD: &str = "me:$2y$04$L3ax3CTWHwPwXL1HYWTFcOKX4xFzuePXRFm4wzPBWzerCMqJ72tTq";

/// A refresh token that the token server accepts in place of [`LOGIN`].
pub const REFRESH_TOKEN: &str = "refresh";

/// How a client reaches the registry and logs in to it.
#[derive(Clone, Copy)]
pub enum Access {
    /// The registry needs no login, and uses plain HTTP. Every other variant uses TLS.
    Open,
    /// The registry asks for HTTP basic authentication.
    Basic,
    /// The registry sends clients to a token server under this host name. `127.0.0.1` is the
    /// registry's own host, and `localhost` counts as another.
    Token(&'static str),
    /// The registry uses a token server on its own host, and redirects requests for blobs to
    /// [`Registry::storage`].
    TokenAndRedirect,
}

/// A running registry, which is stopped when this value is dropped.
pub struct Registry {
    /// The registry's address and port, such as `127.0.0.1:5000`.
    pub host: String,
    /// The server that issues tokens.
    pub tokens: Server,
    /// The server to which requests for blobs are redirected under [`Access::TokenAndRedirect`].
    pub storage: Server,
    access: Access,
    folder: TempDir,
    running: Running,
}

fn program(name: &str) -> Command {
    const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/registry-tools");
    static FOLDER: LazyLock<String> = LazyLock::new(|| tool(SCRIPT, &[]));
    Command::new(format!("{}/{name}", *FOLDER))
}

impl Registry {
    pub fn start(access: Access) -> Self {
        let folder = TempDir::new().unwrap();
        let here = folder.path().display().to_string();
        let names = ["127.0.0.1", "localhost"].map(String::from);
        let pair = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let identity = rcgen::CertificateParams::new(names).unwrap();
        let identity = identity.self_signed(&pair).unwrap();
        let (certificate, key) = (format!("{here}/cert.pem"), format!("{here}/key.pem"));
        fs::write(&certificate, identity.pem()).unwrap();
        fs::write(&key, pair.serialize_pem()).unwrap();
        fs::write(format!("{here}/htpasswd"), HTPASSWD).unwrap();

        let tokens = token_server(identity.der(), pair.serialize_der());
        let root = here.clone();
        let storage = Server::new(move |request, reply| {
            reply.range(&fs::read(root.clone() + &request.path).unwrap(), request)
        });
        let by_token = |name: &str| {
            let realm = format!("https://{name}:{}/token", tokens.port());
            json!({"token": {"realm": realm, "service": "rig", "issuer": "rig", "rootcertbundle": certificate}})
        };
        let mut config = json!({
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": here}},
            "http": {"addr": "127.0.0.1:0", "tls": {"certificate": certificate, "key": key}},
        });
        match access {
            Access::Open => config["http"]["tls"] = json!({}),
            Access::Basic => {
                config["auth"] =
                    json!({"htpasswd": {"realm": "rig", "path": format!("{here}/htpasswd")}})
            }
            Access::Token(name) => config["auth"] = by_token(name),
            Access::TokenAndRedirect => {
                config["auth"] = by_token("127.0.0.1");
                let redirect = json!({"name": "redirect", "options": {"baseurl": storage.url("")}});
                config["middleware"] = json!({"storage": [redirect]});
            }
        }
        let file = format!("{here}/config.yaml");
        fs::write(&file, config.to_string()).unwrap();
        let running = Running::start(program("docker-registry").args(["serve", &file]));
        let running = running.until("listening on ");
        let log = running.printed();
        let host = log.split("listening on ").nth(1).unwrap();
        Self {
            host: host.split([',', '"']).next().unwrap().into(),
            tokens,
            storage,
            access,
            folder,
            running,
        }
    }

    /// Returns the path of the registry's certificate, for use as `download.caFile`.
    pub fn certificate(&self) -> String {
        format!("{}/cert.pem", self.folder.path().display())
    }

    /// Runs `oras login`, which stores the credentials in `file`.
    pub fn log_in(&self, file: &str) {
        let (user, password) = LOGIN.split_once(':').unwrap();
        let login = ["login", "-u", user, "-p", password, &self.host];
        self.oras("/", file, &login);
    }

    /// Pushes `files` from `folder` under `name`, and returns the manifest's digest.
    pub fn push(&self, name: &str, folder: &str, files: &[&str]) -> String {
        let logins = self.own_logins();
        if !matches!(self.access, Access::Open) {
            self.log_in(&logins);
        }
        let reference = format!("{}/{name}", self.host);
        let push = ["push", "--format", "json", &reference];
        let result = self.oras(folder, &logins, &[&push, files].concat());
        let result: Value = serde_json::from_str(&result).unwrap();
        result["digest"].as_str().unwrap().into()
    }

    /// Pushes the manifest or index in `file` under `name`. The registry has to be open.
    pub fn push_manifest(&self, name: &str, file: &str) {
        let push = ["manifest", "push", &format!("{}/{name}", self.host), file];
        self.oras("/", &self.own_logins(), &push);
    }

    /// Returns the manifest of `name`, as oras fetches it with the file of `logins`.
    pub fn manifest(&self, name: &str, logins: &str) -> String {
        let fetch = ["manifest", "fetch", &format!("{}/{name}", self.host)];
        self.oras("/", logins, &fetch)
    }

    fn own_logins(&self) -> String {
        format!("{}/auth.json", self.folder.path().display())
    }

    fn oras(&self, folder: &str, logins: &str, arguments: &[&str]) -> String {
        let mut oras = program("oras");
        oras.current_dir(folder).args(arguments);
        oras.args(["--registry-config", logins]);
        match self.access {
            Access::Open => oras.arg("--plain-http"),
            _ => oras.args(["--ca-file", &self.certificate()]),
        };
        Running::start(&mut oras).finish().ok().text()
    }

    /// Returns the `oci://` URL of `name` in this registry.
    pub fn url(&self, name: &str) -> String {
        format!("oci://{}/{name}", self.host)
    }

    /// Returns how many of slotup's requests begin with `start`, such as `GET /v2/os/`, and have
    /// got the status 200, according to the access log.
    pub fn answered(&self, start: &str) -> usize {
        let parts = [&format!("\"{start}"), "\" 200 ", "\"slotup/"];
        let log = self.running.printed();
        let fits = |line: &&str| parts.iter().all(|part| line.contains(part));
        log.lines().filter(fits).count()
    }

    /// Returns how many bytes of blobs the registry has sent to slotup, according to its access
    /// log.
    pub fn bytes_sent(&self) -> usize {
        let log = self.running.printed();
        let is_blob = |line: &&str| line.contains("\"GET /v2/") && line.contains("/blobs/");
        let lines = log.lines().filter(is_blob);
        let sizes = lines.filter(|line| line.contains("\"slotup/")).map(|line| {
            let after_request = line.split("\" ").nth(1).unwrap();
            after_request.split(' ').nth(1).unwrap().parse::<usize>()
        });
        sizes.map(Result::unwrap).sum()
    }
}

/// Starts a token server. A client with [`LOGIN`] or [`REFRESH_TOKEN`] is granted all that it asks
/// for. An anonymous client is granted only the repository `public`.
fn token_server(certificate: &[u8], key: Vec<u8>) -> Server {
    let header =
        json!({"typ": "JWT", "alg": "ES256", "x5c": [BASE64_STANDARD.encode(certificate)]});
    let private = rustls::pki_types::PrivatePkcs8KeyDer::from(key.clone());
    #[allow(deprecated)] // It picks ring, which slotup links.
    let tls = rustls::ServerConfig::builder().with_no_client_auth();
    let tls = tls.with_single_cert(vec![certificate.to_vec().into()], private.into());
    Server::start(Some(tls.unwrap()), move |request, reply| {
        let basic = format!("authorization: basic {}\n", BASE64_STANDARD.encode(LOGIN));
        let form = format!("{}&{}", request.path, request.body);
        let form = percent_encoding::percent_decode_str(&form).decode_utf8_lossy();
        let values = |name| {
            form.split(['?', '&'])
                .filter_map(move |it| it.strip_prefix(name))
        };
        let is_known = request.headers.contains(&basic.to_lowercase())
            || values("refresh_token=").eq([REFRESH_TOKEN]);
        if !is_known && request.headers.contains("authorization") || values("service=").ne(["rig"])
        {
            return reply.whole(401, b"{}");
        }
        let grants = values("scope=").filter_map(|scope| {
            let (name, actions) = scope.strip_prefix("repository:")?.split_once(':')?;
            let actions: Vec<_> = actions.split(',').collect();
            let grant = json!({"type": "repository", "name": name, "actions": actions});
            (is_known || name == "public").then_some(grant)
        });
        let access: Vec<_> = grants.collect();
        let claims = json!({"iss": "rig", "aud": "rig", "exp": u32::MAX, "access": access});
        let parts = [&header, &claims].map(|it| BASE64_URL_SAFE_NO_PAD.encode(it.to_string()));
        let (signed, random) = (parts.join("."), SystemRandom::new());
        let key = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &key, &random);
        let signature = key.unwrap().sign(&random, signed.as_bytes()).unwrap();
        let token = format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature));
        let field = match request.method.as_str() {
            "POST" => "access_token",
            _ => "token",
        };
        reply.whole(200, json!({field: token}).to_string().as_bytes());
    })
}
