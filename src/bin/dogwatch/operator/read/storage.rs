//! Whether a session's files outlive its pod.

use std::path::Path;

use k8s_openapi::api::core::v1::Pod;
use serde_json::Value;

use super::pods;

/// Where Jupyter's images work if the container names no `workingDir`.
const HOME: &str = "/home/jovyan";

/// Whether the working directory of the server, which is the first container, is erased with the pod, because
/// no volume is mounted over it, or the volume is one that lives only as long as the pod.
pub fn is_ephemeral(pod_spec: &Value) -> bool {
    let container = &pod_spec["containers"][0];
    let directory = Path::new(container["workingDir"].as_str().filter(|it| !it.is_empty()).unwrap_or(HOME));
    let mounts = container["volumeMounts"].as_array().into_iter().flatten();
    let above = mounts.filter_map(|mount| Some((mount["mountPath"].as_str()?, &mount["name"])));
    let Some((_, name)) = above.filter(|(path, _)| directory.starts_with(path)).max_by_key(|it| it.0.len())
    else {
        return true;
    };
    // A mount with no volume of its name uses one of the StatefulSet's claim templates. A volume with
    // nothing but a name is an `emptyDir`.
    let mut volumes = pod_spec["volumes"].as_array().into_iter().flatten();
    volumes.find(|volume| volume["name"] == *name).and_then(Value::as_object).is_some_and(|volume| {
        volume.len() == 1 || volume.contains_key("emptyDir") || volume.contains_key("ephemeral")
    })
}

/// Whether ending `pod` would erase files that exist nowhere else. The kubelet has already erased those of
/// a pod that has ended, as after an eviction.
pub fn holds_only_copy(pod: &Pod, is_ephemeral: bool) -> bool {
    is_ephemeral && pods::may_hold_work(pod) && !matches!(pods::phase(pod), Some("Failed" | "Succeeded"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_innermost_volume_over_the_working_directory_decides() {
        let volumes = json!([
            {"name": "claim", "persistentVolumeClaim": {"claimName": "a"}},
            {"name": "scratch", "emptyDir": {}},
            {"name": "bare"},
        ]);
        for (mounts, expected) in [
            (&[][..], true),
            (&[("claim", "/home/jovyan/")], false),
            (&[("claim", "/home/jov"), ("claim", "/data")], true),
            (&[("claim", "/home"), ("scratch", "/home/jovyan")], true),
            (&[("scratch", "/home"), ("claim", "/home/jovyan"), ("scratch", "/dev/shm")], false),
            (&[("bare", "/home")], true),
            (&[("from-a-claim-template", "/home")], false),
        ] {
            let mounts: Value =
                mounts.iter().map(|(name, at)| json!({"name": name, "mountPath": at})).collect();
            let pod = json!({"containers": [{"volumeMounts": mounts}], "volumes": volumes});
            assert_eq!(is_ephemeral(&pod), expected, "{mounts}");
        }
    }
}
