//! Whether the cluster serves the kinds and APIs that the settings call for.

use kube::Client;

use super::finding::Findings;
use crate::cli::discovery::{is_installed, is_served};
use crate::operator::text::report::Right;
use crate::operator::{self, SessionKind};

/// Returns the kinds that are both wanted and installed: only those need rights.
pub async fn check_kinds(
    client: &Client,
    flags: &operator::Flags,
    findings: &mut Findings,
) -> Vec<SessionKind> {
    let (mut installed, mut absent) = (Vec::new(), Vec::new());
    for kind in flags.selected_kinds() {
        match is_installed(client, kind).await {
            Ok(true) => {
                findings.ok("CRDs", format!("{} is installed", kind.definition().crd_name));
                installed.push(kind);
            }
            Ok(false) => absent.push(kind),
            Err(error) => findings.unchecked("CRDs", error),
        }
    }
    // Unless it was asked for by name, a kind may be absent as long as another is there.
    let is_missed = !flags.kinds.is_empty() || installed.is_empty();
    for kind in absent {
        let message = format!("{} is not installed", kind.definition().crd_name);
        let flag = kind.definition().name.to_lowercase();
        match is_missed {
            true => findings.problem(
                "CRDs",
                message,
                format!("dogwatch crds --kinds {flag} | kubectl apply --server-side -f -"),
            ),
            false => findings.ok("CRDs", format!("{message}; it will be served if it appears")),
        }
    }
    installed
}

/// Routing and culling by CPU need APIs that Kubernetes does not come with. Reports each one that `rights` name
/// and the cluster does not serve.
pub async fn check_add_ons(client: &Client, rights: &[Right], findings: &mut Findings) {
    let mut seen = Vec::new();
    for Right { group, resource, purpose, .. } in rights {
        let name = format!("{resource}.{group}");
        let is_a_kind = SessionKind::ALL.iter().any(|kind| kind.definition().crd_name == name);
        if !group.contains('.') || resource.contains('/') || is_a_kind || seen.contains(&name) {
            continue;
        }
        match is_served(client, group, resource).await {
            Ok(true) => {}
            Ok(false) => findings.problem(
                "CRDs",
                format!("the cluster does not serve {name}, needed to {purpose}"),
                "install what provides it, or turn that feature off",
            ),
            Err(error) => findings.unchecked("CRDs", error),
        }
        seen.push(name);
    }
}
