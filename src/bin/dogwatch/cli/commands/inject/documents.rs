//! A stream of manifests, read and written so that each unchanged document keeps its text.

use std::{
    fs::File,
    io::{IsTerminal, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow, ensure};
use serde_json::Value;
use serde_saphyr::options::DuplicateKeyPolicy;

/// For all input together.
const LARGEST_INPUT: usize = 32 << 20;

pub struct Document {
    /// From its `---` on, if it has one.
    text: String,
    /// Null if it cannot be of interest.
    as_read: Value,
    value: Value,
}

impl Document {
    /// Itself, or the items of a `List`.
    pub fn objects(&self) -> &[Value] {
        let items = self.value["items"].as_array().filter(|_| self.value["kind"] == "List");
        items.map_or(std::slice::from_ref(&self.value), Vec::as_slice)
    }

    pub fn objects_mut(&mut self) -> &mut [Value] {
        if self.value["kind"] != "List" {
            return std::slice::from_mut(&mut self.value);
        }
        self.value["items"].as_array_mut().map(Vec::as_mut_slice).unwrap_or_default()
    }
}

pub fn read(files: &[PathBuf]) -> anyhow::Result<Vec<Document>> {
    ensure!(
        !files.is_empty() || !std::io::stdin().is_terminal(),
        "name a file of manifests, or pipe them in"
    );
    let (mut documents, mut room) = (Vec::new(), LARGEST_INPUT);
    for file in files.iter().map(PathBuf::as_path).chain(files.is_empty().then_some(Path::new("-"))) {
        let name = if file == "-" { "standard input".into() } else { file.display().to_string() };
        let text = text_of(file, room).with_context(|| format!("cannot read {name}"))?;
        room -= text.len();
        let mut line = 0;
        for text in split(text.trim_start_matches('\u{feff}')) {
            let value = parse(text, line).with_context(|| format!("cannot read {name}"))?;
            documents.push(Document { text: text.to_owned(), as_read: value.clone(), value });
            line += text.lines().count() as u64;
        }
    }
    Ok(documents)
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

/// As kubectl reads it: in YAML 1.1, where the last of two equal keys wins.
fn parse(text: &str, lines_before: u64) -> anyhow::Result<Value> {
    let kind = text.lines().find_map(|line| line.strip_prefix("kind:"));
    if kind.is_some_and(|kind| ["Deployment", "List", "Role"].iter().all(|it| !kind.contains(it))) {
        return Ok(Value::Null);
    }
    let options = serde_saphyr::options! {
        legacy_octal_numbers: true,
        with_snippet: false,
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        budget: serde_saphyr::budget! { max_nodes: LARGEST_INPUT, max_events: LARGEST_INPUT },
    };
    // The parser's own message quotes the document, which may be a Secret.
    serde_saphyr::from_str_with_options(text, options).map_err(|error| {
        let (line, column) = error.location().map_or((1, 1), |at| (at.line(), at.column()));
        let problem = match error {
            serde_saphyr::Error::NonFiniteFloat { .. } => {
                "a value needs quotes, or it is too large a number,"
            }
            _ => "it is not valid YAML",
        };
        anyhow!("{problem} at line {}, column {column}", lines_before + line)
    })
}

/// The documents, and after them the `added` objects.
pub fn write(documents: &[Document], added: &[Value]) -> anyhow::Result<String> {
    let mut stream = String::new();
    let mut append = |text: &str| {
        // At the start too before JSON, or kubectl would expect nothing but JSON.
        let needs_mark = !stream.is_empty() || text.trim_start().starts_with('{');
        stream.push_str(if needs_mark && !starts_document(text) { "---\n" } else { "" });
        stream.push_str(text);
        stream.push_str(if text.ends_with('\n') { "" } else { "\n" });
    };
    for Document { text, as_read, value } in documents.iter().filter(|it| !it.text.is_empty()) {
        if value == as_read {
            append(text);
            continue;
        }
        let is_preamble = |line: &&str| {
            matches!(line.trim_start_matches("---").trim_start().chars().next(), None | Some('#'))
        };
        append(&(text.split_inclusive('\n').take_while(is_preamble).collect::<String>() + &yaml(value)?));
    }
    for object in added {
        append(&yaml(object)?);
    }
    Ok(stream)
}

fn yaml(object: &Value) -> anyhow::Result<String> {
    Ok(serde_saphyr::to_string_with_options(
        object,
        serde_saphyr::ser_options! { prefer_block_scalars: false },
    )?)
}
