//! Builds signed images of two parts, with Debian's unmodified kernel, and serves them to a board.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use super::disk::{DEBIAN_BOARD, FactoryDisk};
use crate::rig::{Board, Server, tool, upgrade};

/// A vendor who signs and publishes images, and the web server that its boards follow.
pub struct Vendor {
    pub files: Board,
    /// The files that the server sends, by their paths.
    served: Arc<Mutex<HashMap<String, Arc<Vec<u8>>>>>,
    pub server: Server,
}

impl Vendor {
    pub fn new() -> Self {
        let (files, served) = (
            Board::new(),
            Arc::<Mutex<HashMap<_, Arc<Vec<u8>>>>>::default(),
        );
        let keys = "openssl genpkey -algorithm ed25519 -out $0/key && \
                    openssl pkey -in $0/key -pubout -out $0/vendor.pem";
        tool("sh", &["-c", keys, &files.path("")]);
        let all = served.clone();
        let server = Server::new(move |request, reply| {
            let found = all.lock().unwrap().get(&request.path).cloned();
            match found {
                Some(bytes) => reply.range(&bytes, request),
                None => reply.whole(404, b""),
            }
        });
        Self {
            files,
            served,
            server,
        }
    }

    /// Returns the URL that a board has for the file `name` on the server.
    pub fn url(&self, name: &str) -> String {
        self.server
            .url(&format!("/{name}"))
            .replace("127.0.0.1", "host.sim")
    }

    pub fn serve(&self, name: &str, bytes: Vec<u8>) {
        self.served
            .lock()
            .unwrap()
            .insert(format!("/{name}"), bytes.into());
    }

    /// Builds and publishes an image, with deltas from the versions in `bases`, and returns its
    /// catalog entry. The shell `command` can change the trees `boot` and `root`. The image's two
    /// parts stay in the folder that is named for the version.
    pub fn publish(&self, version: &str, bases: &[&str], command: &str) -> Value {
        let files = &self.files;
        let config = json!({"from": self.url("upgrade"), "health": {"minUptime": "0s"}});
        let command = format!(
            "install -D {} root/etc/slotup/keys/vendor.pem; echo '{config}' >root/etc/slotup/config.yaml\n\
             {command}",
            files.path("vendor.pem")
        );
        files.write(&format!("{version}/empty"), "");
        let folder = files.path(version);
        tool(
            &format!("{DEBIAN_BOARD}/make-parts"),
            &[&folder, version, &command],
        );

        let (name, packed) = (format!("{version}.zst"), format!("{folder}.zst"));
        let mut arguments = format!(
            "pack {folder}/rootfs.erofs --part boot={folder}/boot.ext4 --version {version} --level 1 \
             --key {} --output {packed} --url {}",
            files.path("key"),
            self.url(&name)
        );
        for base in bases {
            arguments += &format!(" --from {}.zst", files.path(base));
        }
        let entry = files
            .slotup(&Vec::from_iter(arguments.split(' ')))
            .ok()
            .text();
        let deltas = bases.iter().map(|base| format!("{name}.from-{base}.delta"));
        for name in deltas.chain([name.clone()]) {
            self.serve(&name, files.read(&name));
        }
        serde_norway::from_str(&entry).unwrap()
    }

    /// Has the boards install the image of this catalog `entry`, whatever they have tried before.
    pub fn ask_for(&self, entry: &Value, nonce: u64) {
        let mut document = upgrade(std::slice::from_ref(entry));
        document["spec"]["allowDowngrade"] = true.into();
        document["spec"]["retryNonce"] = nonce.to_string().into();
        self.serve("upgrade", document.to_string().into());
    }

    /// Returns the disk of a new board that runs `version`, on a medium of 1 GiB.
    pub fn new_board(&self, version: &str) -> FactoryDisk {
        let files = Board::new();
        files.write("packed", self.files.read(&format!("{version}.zst")));
        let disk = FactoryDisk::new(files, "packed", &[]);
        disk.put_on_medium(1 << 30);
        disk
    }

    /// Whether both partitions of `slot` hold the image of this `version`.
    pub fn is_in_slot(&self, version: &str, disk: &FactoryDisk, slot: &str) -> bool {
        let holds = |(part, file): (&str, &str)| {
            let bytes = self.files.read(&format!("{version}/{file}"));
            !bytes.is_empty() && disk.read(&format!("{part}.{slot}"), bytes.len()) == bytes
        };
        [("rootfs", "rootfs.erofs"), ("boot", "boot.ext4")]
            .into_iter()
            .all(holds)
    }
}
