//! Turns the pages of a LIST into watch events, for a watch that must begin with what exists. Pure.

use bytes::Bytes;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use super::encoding::Encoding;
use super::protobuf;
use crate::feed::skim;
use crate::feed::wire::{Garbled, Meta, Page};

/// The annotation on the bookmark that ends a streaming list.
const END_OF_LIST: (&str, &str) = ("k8s.io/initial-events-end", "true");

#[derive(Deserialize)]
struct Typed {
    kind: Option<IgnoredAny>,
}

impl Page {
    pub(super) fn read(encoding: Encoding, body: &Bytes) -> Result<Self, Garbled> {
        if encoding == Encoding::Protobuf { protobuf::page(body) } else { Self::from_json(body) }
    }

    pub(super) fn encoding(&self) -> Encoding {
        if self.is_protobuf { Encoding::Protobuf } else { Encoding::Json }
    }

    pub(super) fn skim<'a>(&self, item: &'a [u8]) -> Result<Meta<'a>, Garbled> {
        if self.is_protobuf { protobuf::skim(item) } else { skim(item).ok_or(Garbled) }
    }

    fn kind_of_items(&self) -> &str {
        self.kind.strip_suffix("List").unwrap_or(&self.kind)
    }

    pub(super) fn added(&self, item: &Bytes) -> Vec<u8> {
        let (api_version, kind) = (&self.api_version, self.kind_of_items());
        if self.is_protobuf {
            return protobuf::event("ADDED", api_version, kind, item.clone());
        }
        // The object of an event must have `kind` and `apiVersion`. A built-in kind's list leaves them out
        // of its items, so they are added.
        let opening = match serde_json::from_slice(item) {
            Ok(Typed { kind: Some(_) }) => "{".into(),
            _ => format!(r#"{{"kind":{},"apiVersion":{},"#, json!(kind), json!(api_version)),
        };
        let fields = item.get(1..).unwrap_or_default();
        [br#"{"type":"ADDED","object":"#, opening.as_bytes(), fields, b"}\n"].concat()
    }

    pub(super) fn end_of_list(&self) -> Vec<u8> {
        let (api_version, kind) = (&self.api_version, self.kind_of_items());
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
