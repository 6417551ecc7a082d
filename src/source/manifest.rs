//! Parses the manifest of an OCI artifact, and chooses one of the files that it lists.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::release::{Catalog, Digest};
use crate::text;

/// What a registry sends for a tag or a digest.
pub enum Manifest {
    Artifact(Artifact),
    /// An index whose only artifact has the manifest with this digest.
    Index(Digest),
}

/// The files that `oras push` has stored under one manifest.
pub struct Artifact(Vec<File>);

struct File {
    /// The path that `oras push` was given. It is empty if the file has no name.
    title: String,
    /// The digest of the file's blob, or `None` if that is not a SHA-256.
    digest: Option<Digest>,
    is_folder: bool,
}

impl Manifest {
    /// Parses a manifest or an index. Fails for a container image, and for an index that does not
    /// have exactly one artifact.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let manifest = text::json_value(bytes).context("the server sent no manifest")?;
        if let Some(listed) = manifest["manifests"].as_array() {
            let artifacts: Vec<_> = listed.iter().filter(|it| !is_attestation(it)).collect();
            let [only] = artifacts[..] else {
                bail!(
                    "it is an index of {} artifacts; name one of its manifests by its digest",
                    artifacts.len()
                );
            };
            return digest_of(only).map(Self::Index);
        }
        let layers = manifest["layers"].as_array();
        let layers = layers.context("the server sent no manifest")?;
        ensure!(
            !layers.iter().all(is_container_layer),
            "it holds no file from `oras push`; a container image cannot be installed"
        );
        let files = layers.iter().map(|layer| File {
            title: title_of(layer).into(),
            digest: digest_of(layer).ok(),
            is_folder: layer["annotations"]["io.deis.oras.content.unpack"] == "true",
        });
        Ok(Self::Artifact(Artifact(files.collect())))
    }
}

impl Artifact {
    /// Returns the digest of the file with this `name`. Without a name, the file is the catalog, or
    /// else the only file, or else the only one that is not a delta.
    pub fn digest_of(&self, name: Option<&str>) -> Result<Digest> {
        let having = |fits: &dyn Fn(&str) -> bool| {
            let fitting = self.0.iter().filter(|file| fits(&file.title));
            Some(fitting.collect::<Vec<_>>()).filter(|all| !all.is_empty())
        };
        // oras keeps the whole path that it was given, so the last part of a title matches too.
        let named = |name: &str| {
            having(&|title| title == name)
                .or_else(|| having(&|title| title.rsplit('/').next() == Some(name)))
        };
        let fitting = match name {
            Some(name) => named(name),
            None => named(Catalog::FILE_NAME)
                .or_else(|| having(&|title| self.0.len() == 1 || !title.ends_with(".delta"))),
        };
        match fitting.as_deref() {
            Some([file]) if file.is_folder => bail!("it holds a folder; push the file itself"),
            Some([file]) => file.digest.context("its digest is not a SHA-256"),
            None if name.is_some() => bail!("there is no such file, only {}", self.titles()),
            _ => bail!(
                "it holds {}; name one by adding #FILE to the URL",
                self.titles()
            ),
        }
    }

    /// Returns the start of the list of files, for a message.
    fn titles(&self) -> String {
        let titles = self.0.iter().map(|file| match file.title.as_str() {
            "" => "a file with no name",
            title => title,
        });
        text::excerpt(&titles.collect::<Vec<_>>().join(", "), 200)
    }
}

fn title_of(layer: &Value) -> &str {
    let title = &layer["annotations"]["org.opencontainers.image.title"];
    title.as_str().unwrap_or_default()
}

fn digest_of(descriptor: &Value) -> Result<Digest> {
    descriptor["digest"].as_str().unwrap_or_default().parse()
}

/// Whether `layer` is a layer of a container image, and not a file from `oras push`.
fn is_container_layer(layer: &Value) -> bool {
    let kind = layer["mediaType"].as_str().unwrap_or_default();
    title_of(layer).is_empty() && (kind.contains(".v1.tar") || kind.contains(".rootfs.diff."))
}

/// Whether an entry of an index is an attestation, which BuildKit lists beside what it has built.
fn is_attestation(entry: &Value) -> bool {
    entry["annotations"]["vnd.docker.reference.type"] == "attestation-manifest"
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Parses a manifest as oras writes it. Each file's content is its title.
    fn artifact<'a>(titles: impl IntoIterator<Item = &'a str>) -> Artifact {
        let layer = |title| {
            json!({
                "mediaType": "application/vnd.oci.image.layer.v1.tar",
                "digest": format!("sha256:{}", Digest::of(title)),
                "size": 1,
                "annotations": {"org.opencontainers.image.title": title},
            })
        };
        let layers: Vec<_> = titles.into_iter().map(layer).collect();
        match Manifest::parse(json!({"layers": layers}).to_string().as_bytes()).unwrap() {
            Manifest::Artifact(artifact) => artifact,
            Manifest::Index(_) => panic!("it is not an index"),
        }
    }

    #[test]
    fn without_a_name_the_catalog_is_chosen_and_then_the_only_image() {
        for (titles, expected) in [
            ("a.zst b.zst catalog.yaml", Some("catalog.yaml")),
            ("os/a.zst os/catalog.yaml", Some("os/catalog.yaml")),
            ("old/catalog.yaml catalog.yaml", Some("catalog.yaml")),
            ("a/catalog.yaml b/catalog.yaml", None),
            ("a.delta a.zst", Some("a.zst")),
            ("a.delta", Some("a.delta")),
            ("a.zst b.zst", None),
        ] {
            let chosen = artifact(titles.split(' ')).digest_of(None).ok();
            assert_eq!(chosen, expected.map(Digest::of), "{titles}");
        }
    }

    #[test]
    fn an_artifact_may_have_five_thousand_files() {
        let images = std::iter::repeat_n("v1.34.3.img.zst", 5000);
        let chosen = artifact(images.chain(["catalog.yaml"])).digest_of(None);
        assert_eq!(chosen.unwrap(), Digest::of("catalog.yaml"));
    }
}
