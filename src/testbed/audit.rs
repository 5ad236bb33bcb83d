//! The API server's own record of who asked for what.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::error::{Context, Result};
use super::requests::{Attributes, Requests, WRITE_VERBS};
use crate::inspect::LeaseClaims;

pub(super) const ADMIN: &str = "admin";
/// The ConfigMap whose dry run tells whether a webhook is in effect.
pub(super) const PROBE_NAME: &str = "testbed-webhook-probe";

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Policy {
    pub(super) reads: bool,
    pub(super) lease_bodies: bool,
}

impl Policy {
    pub(super) fn to_json(self) -> String {
        let level = |wanted, level, otherwise| if wanted { level } else { otherwise };
        let leases = json!([{"group": "coordination.k8s.io", "resources": ["leases"]}]);
        let rules = json!([
            {"level": "None", "users": ["system:apiserver"]},
            // After a change of rights the testbed polls with access reviews, which are no part of any test.
            {"level": "None", "users": [ADMIN], "resources": [{"group": "authorization.k8s.io"}]},
            {"level": level(self.lease_bodies, "RequestResponse", "Metadata"), "verbs": WRITE_VERBS, "resources": leases},
            {"level": "Metadata", "verbs": WRITE_VERBS},
            {"level": level(self.reads, "Metadata", "None"), "verbs": ["watch"], "omitStages": ["ResponseComplete"]},
            {"level": level(self.reads, "Metadata", "None"), "omitStages": ["ResponseStarted"]},
        ]);
        let policy = json!({
            "apiVersion": "audit.k8s.io/v1",
            "kind": "Policy",
            "omitStages": ["RequestReceived"],
            "omitManagedFields": true,
            "rules": rules,
        });
        policy.to_string()
    }
}

/// One request in the audit log. A text that does not apply is empty.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AuditEntry {
    /// Who asked: [`User::name`](super::User::name), or `admin`.
    pub user: String,
    /// The `User-Agent` header.
    pub user_agent: String,
    /// The RBAC verb.
    pub verb: String,
    /// The resource's plural name.
    pub resource: String,
    /// For example `status`.
    pub subresource: String,
    /// The namespace addressed.
    pub namespace: String,
    /// The object's name.
    pub name: String,
    /// The path and the query.
    pub uri: String,
    /// The HTTP status of the answer.
    pub code: u16,
    /// Which API server was asked: 1, or 2 for the second of [two](super::ControlPlaneBuilder::two_api_servers).
    pub api_server: usize,
    /// When the API server received the request.
    pub received: Timestamp,
    /// When it had answered, or for a watch had begun to.
    pub answered: Timestamp,
    /// What was sent, for a Lease with [`audit_lease_bodies`](super::ControlPlaneBuilder::audit_lease_bodies).
    pub request_object: Option<Arc<Value>>,
    /// What came back, likewise.
    pub response_object: Option<Arc<Value>>,
    /// What the stored object says, if it is one of a ring's Leases.
    pub(super) claims: Option<Arc<LeaseClaims>>,
    /// Why it failed, if it did.
    pub(super) message: String,
}

impl AuditEntry {
    /// Whether the answer was a success.
    pub fn succeeded(&self) -> bool {
        (200..300).contains(&self.code)
    }

    /// The `holderIdentity` that this write left on a Lease: empty if it released or deleted the Lease.
    /// `None` if the write failed or its body was not audited.
    pub fn lease_holder(&self) -> Option<&str> {
        let lease = self.response_object.as_ref().filter(|_| self.succeeded())?;
        Some(lease["spec"]["holderIdentity"].as_str().unwrap_or_default())
    }
}

/// One line of the log: the request as a selector sees it, and as a test does.
fn parse(line: &[u8], api_server: usize) -> Result<(Attributes, AuditEntry)> {
    let action = "parse the audit log";
    let mut event: Value = serde_json::from_slice(line).cannot(action)?;
    let mut body = |field| event.get_mut(field).map(|body| Arc::new(body.take()));
    let (request_object, response_object) = (body("requestObject"), body("responseObject"));
    let text = |pointer| event.pointer(pointer).and_then(Value::as_str).unwrap_or_default().to_owned();
    let entry = AuditEntry {
        user: text("/user/username"),
        user_agent: text("/userAgent"),
        verb: text("/verb"),
        resource: text("/objectRef/resource"),
        subresource: text("/objectRef/subresource"),
        namespace: text("/objectRef/namespace"),
        name: text("/objectRef/name"),
        uri: text("/requestURI"),
        code: u16::deserialize(&event["responseStatus"]["code"]).unwrap_or(0),
        api_server,
        received: text("/requestReceivedTimestamp").parse().cannot(action)?,
        answered: text("/stageTimestamp").parse().cannot(action)?,
        message: text("/responseStatus/message"),
        claims: response_object.as_deref().and_then(LeaseClaims::of).map(Arc::new),
        request_object,
        response_object,
    };
    let AuditEntry { verb, resource, subresource, namespace, name, uri, .. } = entry.clone();
    let path = uri.split('?').next().filter(|_| resource.is_empty()).unwrap_or_default().to_owned();
    let group = text("/objectRef/apiGroup");
    Ok((Attributes { verb, group, resource, subresource, namespace, name, path }, entry))
}

/// Follows the logs, parsing each line once, so that a test can poll it.
pub(super) struct Reader {
    dir: PathBuf,
    logs: Vec<Log>,
    entries: Vec<(Attributes, AuditEntry)>,
}

impl Reader {
    pub(super) fn new(dir: &Path) -> Self {
        Self { dir: dir.to_owned(), logs: Vec::new(), entries: Vec::new() }
    }

    /// Names the file for one run of an API server. A server that is killed may leave half a line, so the
    /// next run does not append to the same file.
    pub(super) fn add_log(&mut self, api_server: usize) -> String {
        let name = match self.logs.len() {
            0 => "audit.log".to_owned(),
            earlier => format!("audit-{}.log", earlier + 1),
        };
        self.logs.push(Log { path: self.dir.join(&name), api_server, offset: 0 });
        name
    }

    pub(super) fn read(&mut self, requests: &Requests) -> Result<Vec<AuditEntry>> {
        for log in &mut self.logs {
            let unread = log.unread().cannot("read the audit log")?;
            for line in unread.split_inclusive(|&byte| byte == b'\n').filter(|line| line.ends_with(b"\n")) {
                let (attributes, entry) = parse(line, log.api_server)?;
                // After a change of webhooks the testbed polls with dry runs, which are no part of any test.
                // An audit policy cannot select a create by name, so they are left out here.
                if entry.user != ADMIN || entry.name != PROBE_NAME {
                    self.entries.push((attributes, entry));
                }
                log.offset += line.len() as u64;
            }
        }
        if self.logs.len() > 1 {
            self.entries.sort_by_key(|(_, entry)| entry.answered);
        }
        let selected = self.entries.iter().filter(|(attributes, _)| requests.matches(attributes));
        Ok(selected.map(|(_, entry)| entry.clone()).collect())
    }
}

struct Log {
    path: PathBuf,
    api_server: usize,
    offset: u64,
}

impl Log {
    fn unread(&self) -> io::Result<Vec<u8>> {
        let mut file = match File::open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            opened => opened?,
        };
        file.seek(SeekFrom::Start(self.offset))?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}
