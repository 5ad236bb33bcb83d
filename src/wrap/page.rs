//! Turns the pages of a LIST into watch events, for a watch that must begin with what exists. Pure.

use bytes::Bytes;
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;

use super::encoding::Encoding;
use super::protobuf;
use crate::feed::skim;
use crate::feed::wire::{Garbled, Meta, Page};

/// The annotation on the bookmark that ends a streaming list.
const END_OF_LIST: (&str, &str) = ("k8s.io/initial-events-end", "true");

#[derive(Deserialize)]
struct Typed {
    kind: Option<String>,
}

#[derive(Deserialize)]
struct Row<'a> {
    #[serde(borrow)]
    object: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Table<'a> {
    #[serde(borrow, default)]
    rows: Vec<Row<'a>>,
}

#[derive(Deserialize)]
struct TableEvent<'a> {
    #[serde(borrow)]
    object: Table<'a>,
}

impl<'a> Row<'a> {
    /// Empty if the client has asked for rows without their objects.
    fn meta(&self) -> Option<Meta<'a>> {
        self.object.map_or(Some(Meta::default()), |object| skim(object.get().as_bytes()))
    }
}

/// The object of an event can be a `Table` of one row. The namespace is then that of the row's object, which this
/// returns. `None` for any other event.
pub(super) fn namespace_of_row(event: &[u8]) -> Option<String> {
    let TableEvent { object } = serde_json::from_slice(event).ok()?;
    Some(object.rows.first()?.meta()?.namespace.into_owned())
}

fn own_kind(item: &[u8]) -> Option<String> {
    serde_json::from_slice::<Typed>(item).ok()?.kind
}

impl Page {
    pub(super) fn read(encoding: Encoding, body: &Bytes) -> Result<Self, Garbled> {
        if encoding == Encoding::Protobuf { protobuf::page(body) } else { Self::from_json(body) }
    }

    pub(super) fn encoding(&self) -> Encoding {
        if self.is_protobuf { Encoding::Protobuf } else { Encoding::Json }
    }

    pub(super) fn skim<'a>(&self, item: &'a [u8]) -> Result<Meta<'a>, Garbled> {
        match self {
            Self { is_protobuf: true, .. } => protobuf::skim(item),
            Self { columns: None, .. } => skim(item).ok_or(Garbled),
            _ => serde_json::from_slice::<Row<'_>>(item).ok().and_then(|row| row.meta()).ok_or(Garbled),
        }
    }

    /// The kind of its items, if the page shows that for certain. A CRD can give its list any name, so an empty
    /// list of custom resources does not.
    pub(super) fn kind_of_items(&self) -> Option<String> {
        let group = self.api_version.rsplit_once('/').unwrap_or_default().0;
        if self.is_protobuf || !group.contains('.') || group == "meta.k8s.io" {
            return Some(self.usual_kind_of_items().to_owned());
        }
        self.items.first().map(|item| own_kind(item).unwrap_or_else(|| self.usual_kind_of_items().to_owned()))
    }

    pub(super) fn usual_kind_of_items(&self) -> &str {
        self.kind.strip_suffix("List").unwrap_or(&self.kind)
    }

    /// An event whose object is a `Table` with these columns and one row.
    fn table_event(&self, event_type: &str, version: &str, columns: &[u8], row: &[u8]) -> Vec<u8> {
        let (api_version, metadata) = (json!(self.api_version), json!({"resourceVersion": version}));
        let opening = format!(
            r#"{{"type":"{event_type}","object":{{"kind":"Table","apiVersion":{api_version},"metadata":{metadata},"#
        );
        [opening.as_bytes(), br#""columnDefinitions":"#, columns, br#","rows":["#, row, b"]}}\n"].concat()
    }

    pub(super) fn added(&self, item: &Bytes) -> Vec<u8> {
        if let Some(columns) = &self.columns {
            let version = self.skim(item).unwrap_or_default().resource_version;
            return self.table_event(
                "ADDED",
                if version.is_empty() { &self.version } else { &version },
                columns,
                item,
            );
        }
        let (api_version, kind) = (&self.api_version, self.usual_kind_of_items());
        if self.is_protobuf {
            return protobuf::event("ADDED", api_version, kind, item.clone());
        }
        // The object of an event must have `kind` and `apiVersion`. A built-in kind's list leaves them out
        // of its items, so they are added.
        let opening = match own_kind(item) {
            Some(_) => "{".into(),
            None => format!(r#"{{"kind":{},"apiVersion":{},"#, json!(kind), json!(api_version)),
        };
        let fields = item.get(1..).unwrap_or_default();
        [br#"{"type":"ADDED","object":"#, opening.as_bytes(), fields, b"}\n"].concat()
    }

    pub(super) fn end_of_list(&self, kind: &str) -> Vec<u8> {
        let api_version = &self.api_version;
        if self.is_protobuf {
            return protobuf::event(
                "BOOKMARK",
                api_version,
                kind,
                protobuf::blank(&self.version, END_OF_LIST),
            );
        }
        let metadata =
            json!({"resourceVersion": self.version, "annotations": {END_OF_LIST.0: END_OF_LIST.1}});
        if let Some(columns) = &self.columns {
            let object =
                json!({"kind": "PartialObjectMetadata", "apiVersion": api_version, "metadata": metadata});
            let row = json!({"cells": [], "object": object}).to_string();
            return self.table_event("BOOKMARK", &self.version, columns, row.as_bytes());
        }
        let object = json!({"kind": kind, "apiVersion": api_version, "metadata": metadata});
        format!("{}\n", json!({"type": "BOOKMARK", "object": object})).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An empty list would tell the operator that everything is gone.
    #[test]
    fn what_is_no_list_is_not_read_as_an_empty_one() {
        for encoding in [Encoding::Json, Encoding::Protobuf] {
            for body in ["", "{}", "<html>", "k8s\0", "k8s\0\x0a\0", "k8s\0\x12\x7f"] {
                assert!(Page::read(encoding, &body.into()).is_err(), "{encoding:?}: {body:?}");
            }
        }
    }
}
