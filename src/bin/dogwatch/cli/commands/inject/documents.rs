//! A stream of manifests, read and written so that each unchanged document keeps its text.
//!
//! A parsed document can be a hundred times as large as its text. So only the text is held, and each pass
//! over the input parses the documents that it needs, one at a time.

use std::fs::File;
use std::io::{IsTerminal, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use serde_json::Value;
use serde_saphyr::options::DuplicateKeyPolicy;

/// For all input together.
const LARGEST_INPUT: usize = 32 << 20;
/// Keys, values and collections in one document, with its aliases expanded. Each can take 350 bytes.
const MOST_NODES: usize = 600_000;
/// The parser copies what a merge key (`<<`) holds once for each merge around it, so such documents must be small.
const MOST_NODES_WITH_MERGES: usize = 10_000;
/// For the objects that one call of [`Input::find`] returns.
const MOST_KEPT_BYTES: usize = 16 << 20;

/// What Kustomize gives to a function, and expects back.
const RESOURCE_LIST: &str = "ResourceList";

pub struct Input {
    /// The name and the text of each file.
    files: Vec<(String, String)>,
}

impl Input {
    pub fn read(paths: &[PathBuf]) -> anyhow::Result<Self> {
        ensure!(
            !paths.is_empty() || !std::io::stdin().is_terminal(),
            "name a file of manifests, or pipe them in"
        );
        let (mut files, mut room) = (Vec::new(), LARGEST_INPUT);
        for path in paths.iter().map(PathBuf::as_path).chain(paths.is_empty().then_some(Path::new("-"))) {
            let name = if path == "-" { "standard input".into() } else { path.display().to_string() };
            let text = text_of(path, room).with_context(|| format!("cannot read {name}"))?;
            room -= text.len();
            files.push((name, text));
        }
        Ok(Self { files })
    }

    /// Visits each document's text and value. The value is null if the document has none of the `kinds`.
    fn each_document(
        &self,
        kinds: &[&str],
        mut visit: impl FnMut(&str, Value) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        for (name, file) in &self.files {
            let file = file.trim_start_matches('\u{feff}');
            let mut start = 0;
            for text in split(file).filter(|text| !text.is_empty()) {
                let value = parse(text, kinds, &file[..start]);
                visit(text, value.with_context(|| format!("cannot read {name}"))?)?;
                start += text.len();
            }
        }
        Ok(())
    }

    /// The `wanted` objects of these kinds, in their order.
    pub fn find(&self, kinds: &[&str], mut wanted: impl FnMut(&Value) -> bool) -> anyhow::Result<Vec<Value>> {
        let (mut found, mut size) = (Vec::new(), 0);
        self.each_document(&[kinds, &["List"]].concat(), |_, mut document| {
            for object in objects(&mut document) {
                if kinds.iter().any(|kind| object["kind"] == *kind) && wanted(object) {
                    // A CRD's schemas are most of many an input, and nothing here reads them.
                    if let Some(versions) = object.pointer_mut("/spec/versions") {
                        versions.take();
                    }
                    size += size_in_memory(object);
                    ensure!(size <= MOST_KEPT_BYTES, "the operator's own objects are too large, or too many");
                    found.push(object.take());
                }
            }
            Ok(())
        })?;
        Ok(found)
    }

    /// The `args` of a Kustomize function's configuration.
    pub fn function_arguments(&self) -> anyhow::Result<Option<Vec<String>>> {
        let mut arguments = None;
        self.each_document(&[RESOURCE_LIST], |_, mut document| {
            if let Some(args) = document.pointer_mut("/functionConfig/args") {
                ensure!(size_in_memory(args) <= 1 << 16, "the function's `args` are too large");
                let words = serde_json::from_value(args.take()).ok();
                arguments = words.context("the function's `args` are not a list of strings")?;
            }
            Ok(())
        })?;
        Ok(arguments)
    }

    /// Writes the documents, and then the `added` objects. `edit` is given the Deployments among other
    /// objects, in the order of [`Self::find`], and says whether it has changed one.
    pub fn write(
        &self,
        out: impl Write,
        mut edit: impl FnMut(&mut Value) -> bool,
        mut added: Vec<Value>,
    ) -> anyhow::Result<()> {
        let mut stream = Stream { out, is_empty: true };
        self.each_document(&["Deployment", "List"], |text, mut document| {
            let mut is_changed = false;
            objects(&mut document).iter_mut().for_each(|object| is_changed |= edit(object));
            if document["kind"] == RESOURCE_LIST
                && let Some(items) = document["items"].as_array_mut()
            {
                is_changed |= !added.is_empty();
                items.append(&mut added);
            }
            if !is_changed {
                return stream.text(text);
            }
            let is_preamble = |line: &&str| {
                matches!(line.trim_start_matches("---").trim_start().chars().next(), None | Some('#'))
            };
            let preamble = text.split_inclusive('\n').take_while(is_preamble).map(str::len).sum();
            stream.object(&text[..preamble], &document)
        })?;
        added.iter().try_for_each(|object| stream.object("", object))?;
        Ok(stream.out.flush()?)
    }
}

struct Stream<W> {
    out: W,
    is_empty: bool,
}

impl<W: Write> Stream<W> {
    fn text(&mut self, text: &str) -> anyhow::Result<()> {
        // If the stream began with JSON, kubectl would expect nothing but JSON. So a mark goes before that too.
        let needs_mark = !std::mem::take(&mut self.is_empty) || text.trim_start().starts_with('{');
        let mark = if needs_mark && !starts_document(text) { "---\n" } else { "" };
        let end = if text.is_empty() || text.ends_with('\n') { "" } else { "\n" };
        Ok(write!(self.out, "{mark}{text}{end}")?)
    }

    fn object(&mut self, preamble: &str, object: &Value) -> anyhow::Result<()> {
        self.text(preamble)?;
        let options = serde_saphyr::ser_options! { prefer_block_scalars: false };
        Ok(serde_saphyr::to_io_writer_with_options(&mut self.out, object, options)?)
    }
}

/// The document itself, or the items of a list.
fn objects(document: &mut Value) -> &mut [Value] {
    if document["kind"] != "List" && document["kind"] != RESOURCE_LIST {
        return std::slice::from_mut(document);
    }
    document["items"].as_array_mut().map(Vec::as_mut_slice).unwrap_or_default()
}

/// An estimate. Even a map of one entry has room for eleven.
fn size_in_memory(value: &Value) -> usize {
    64 + match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(size_in_memory).sum(),
        Value::Object(map) => map.iter().fold(640, |sum, (key, it)| sum + key.len() + size_in_memory(it)),
        _ => 0,
    }
}

fn text_of(file: &Path, room: usize) -> anyhow::Result<String> {
    let source: Box<dyn Read> =
        if file == "-" { Box::new(std::io::stdin()) } else { Box::new(File::open(file)?) };
    let mut bytes = Vec::new();
    source.take(room as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= room, "the input is larger than {} MiB", LARGEST_INPUT >> 20);
    String::from_utf8(bytes).map_err(|_| anyhow!("it is not UTF-8; save it in that encoding"))
}

fn starts_document(text: &str) -> bool {
    text.strip_prefix("---").is_some_and(|rest| rest.is_empty() || rest.starts_with(char::is_whitespace))
}

fn split(text: &str) -> impl Iterator<Item = &str> {
    let starts = text.match_indices('\n').map(|(at, _)| at + 1).filter(|&at| starts_document(&text[at..]));
    starts.chain([text.len()]).scan(0, |start, end| Some(&text[std::mem::replace(start, end)..end]))
}

/// As kubectl reads it: in YAML 1.1, where the last of two equal keys wins. To Kustomize, `yes` is a string.
fn parse(text: &str, kinds: &[&str], text_before: &str) -> anyhow::Result<Value> {
    let kind = text.lines().find_map(|line| line.strip_prefix("kind:")).unwrap_or(text);
    let is_plain_crd = kind.trim() == "CustomResourceDefinition" && !text.contains("clientConfig");
    if is_plain_crd || kinds.iter().all(|it| !kind.contains(it)) {
        return Ok(Value::Null);
    }
    let within = |budget| {
        let options = serde_saphyr::options! {
            legacy_octal_numbers: true,
            strict_booleans: kind.trim() == RESOURCE_LIST,
            with_snippet: false,
            emit_comments: false,
            duplicate_keys: DuplicateKeyPolicy::LastWins,
            budget: budget,
        };
        serde_saphyr::from_str_with_options(text, options).map_err(|it| (problem(&it), it.location()))
    };
    let parsed = within(serde_saphyr::budget! {
        max_merge_keys: 0,
        max_nodes: MOST_NODES,
        max_events: 2 * MOST_NODES,
        max_depth: 128,
        max_total_scalar_bytes: LARGEST_INPUT,
        max_recorded_anchor_events: MOST_NODES / 10,
        max_recorded_anchor_bytes: LARGEST_INPUT / 2,
    });
    let parsed = match parsed {
        Err((TOO_LARGE, _)) if text.contains("<<") => within(
            serde_saphyr::budget! { max_nodes: MOST_NODES_WITH_MERGES, max_total_scalar_bytes: 1 << 20 },
        ),
        parsed => parsed,
    };
    parsed.map_err(|(problem, location)| {
        let (line, column) = location.map_or((1, 1), |at| (at.line(), at.column()));
        anyhow!("{problem} at line {}, column {column}", text_before.lines().count() as u64 + line)
    })
}

const TOO_LARGE: &str = "one document is too large (leave out the CRDs, split it, or do without `<<`)";

/// The parser's own message quotes the document, which may be a Secret.
fn problem(error: &serde_saphyr::Error) -> &'static str {
    match error {
        serde_saphyr::Error::AliasError { error, .. } => problem(error),
        serde_saphyr::Error::NonFiniteFloat { .. } => "a value needs quotes, or it is too large a number,",
        serde_saphyr::Error::Budget { .. } => TOO_LARGE,
        _ => "it is not valid YAML",
    }
}
