//! The files of a bundle, and the list of those that could not be had.

use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::Context;
use flate2::Compression;
use flate2::write::GzEncoder;
use serde::Serialize;

use crate::cli::outcome::describe;

const FOLDER: &str = "dogwatch-bundle";

pub struct Archive {
    tar: tar::Builder<GzEncoder<std::fs::File>>,
    missing: Vec<String>,
}

impl Archive {
    /// Fails if the file exists. A bundle names namespaces and sessions, so only its owner may read it.
    pub fn create(path: &Path) -> anyhow::Result<Self> {
        let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path);
        let file = file.with_context(|| format!("cannot create {}", path.display()))?;
        Ok(Self { tar: tar::Builder::new(GzEncoder::new(file, Compression::default())), missing: Vec::new() })
    }

    /// Adds a file, or notes why it is missing. Fails only if the archive cannot be written.
    pub fn add(&mut self, name: &str, content: anyhow::Result<String>) -> anyhow::Result<()> {
        match content {
            Ok(text) => self.append(name, &text)?,
            Err(error) => self.lacks(name, &error),
        }
        Ok(())
    }

    pub fn add_json(&mut self, name: &str, value: anyhow::Result<impl Serialize>) -> anyhow::Result<()> {
        self.add(name, value.and_then(|value| Ok(serde_json::to_string_pretty(&value)? + "\n")))
    }

    pub fn lacks(&mut self, name: &str, error: &anyhow::Error) {
        self.missing.push(format!("{name}: {}", describe(error)));
    }

    /// Lists what could not be had in `missing.txt`, and returns that list.
    pub fn finish(mut self) -> anyhow::Result<Vec<String>> {
        if !self.missing.is_empty() {
            self.append("missing.txt", &(self.missing.join("\n") + "\n"))?;
        }
        self.tar.into_inner()?.finish().context("cannot finish the archive")?;
        Ok(self.missing)
    }

    fn append(&mut self, name: &str, text: &str) -> anyhow::Result<()> {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o644);
        header.set_mtime(jiff::Timestamp::now().as_second().unsigned_abs());
        let appended = self.tar.append_data(&mut header, format!("{FOLDER}/{name}"), text.as_bytes());
        appended.with_context(|| format!("cannot write {name} to the archive"))
    }
}
