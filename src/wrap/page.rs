//! One page of a LIST in either encoding, and the watch events that say the same. Pure.

use bytes::Bytes;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;
use serde_json::value::RawValue;

use super::encoding::Encoding;
use super::protobuf::{self, ListMeta, TypeMeta};
use crate::feed::skim;
use crate::feed::wire::{Garbled, Meta};

/// On the bookmark that ends a streaming list.
const END_OF_LIST: (&str, &str) = ("k8s.io/initial-events-end", "true");

pub(super) struct Page {
    pub(super) encoding: Encoding,
    pub(super) api_version: String,
    pub(super) kind: String,
    pub(super) version: String,
    /// Empty on the last page.
    pub(super) continuation: String,
    pub(super) items: Vec<Bytes>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct List<'a> {
    api_version: String,
    kind: String,
    #[serde(borrow)]
    metadata: Meta<'a>,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

#[derive(Deserialize)]
struct Typed {
    kind: Option<IgnoredAny>,
}

impl Page {
    pub(super) fn read(encoding: Encoding, body: &Bytes) -> Result<Self, Garbled> {
        if encoding == Encoding::Protobuf {
            let (TypeMeta { api_version, kind }, ListMeta { resource_version, continuation }, items) =
                protobuf::list(body)?;
            return Ok(Self { encoding, api_version, kind, version: resource_version, continuation, items });
        }
        let List { api_version, kind, metadata, items } =
            serde_json::from_slice(body).map_err(|_| Garbled)?;
        let items = items.into_iter().flatten().map(|item| body.slice_ref(item.get().as_bytes())).collect();
        let (version, continuation) = (metadata.resource_version.into(), metadata.continuation.into());
        Ok(Self { encoding, api_version, kind, version, continuation, items })
    }

    pub(super) fn skim<'a>(&self, item: &'a [u8]) -> Result<Meta<'a>, Garbled> {
        match self.encoding {
            Encoding::Json => skim(item).ok_or(Garbled),
            Encoding::Protobuf => protobuf::skim(item),
        }
    }

    fn kind_of_items(&self) -> &str {
        self.kind.strip_suffix("List").unwrap_or(&self.kind)
    }

    pub(super) fn added(&self, item: &Bytes) -> Vec<u8> {
        let (api_version, kind) = (&self.api_version, self.kind_of_items());
        if self.encoding == Encoding::Protobuf {
            return protobuf::event("ADDED", api_version, kind, item.clone());
        }
        // The objects in a list of a built-in kind do not say what they are.
        let opening = match serde_json::from_slice(item) {
            Ok(Typed { kind: Some(_) }) => "{".into(),
            _ => format!(r#"{{"kind":{},"apiVersion":{},"#, json!(kind), json!(api_version)),
        };
        let fields = item.get(1..).unwrap_or_default();
        [br#"{"type":"ADDED","object":"#, opening.as_bytes(), fields, b"}\n"].concat()
    }

    pub(super) fn end_of_list(&self) -> Vec<u8> {
        let (api_version, kind) = (&self.api_version, self.kind_of_items());
        if self.encoding == Encoding::Protobuf {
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
