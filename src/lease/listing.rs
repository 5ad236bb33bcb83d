//! A list of Leases, read one by one. The API server stores times that our types cannot hold, and
//! one such Lease must not hide the others.

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::RawValue;

#[derive(Debug, Default, Deserialize)]
pub(crate) struct Listing {
    #[serde(default)]
    pub(crate) metadata: ListMeta,
    pub(crate) items: Vec<Listed>,
}

#[derive(Debug, Default)]
pub(crate) struct Listed {
    pub(crate) lease: Lease,
    /// Its times had to be left out. No decision of a replica rests on them.
    pub(crate) is_damaged: bool,
}

impl<'de> Deserialize<'de> for Listed {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = Box::<RawValue>::deserialize(deserializer)?;
        if let Ok(lease) = serde_json::from_str(text.get()) {
            return Ok(Self { lease, is_damaged: false });
        }
        let mut lease: Value = serde_json::from_str(text.get()).map_err(serde::de::Error::custom)?;
        for part in ["metadata", "spec"] {
            if let Some(fields) = lease.get_mut(part).and_then(Value::as_object_mut) {
                fields.retain(|key, _| !key.contains("Time") && key != "managedFields");
            }
        }
        // Passing over it would make it look deleted, and its holder may be at work.
        let lease = Lease::deserialize(lease).map_err(serde::de::Error::custom)?;
        Ok(Self { lease, is_damaged: true })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::lease::format;

    #[test]
    fn a_time_out_of_range_anywhere_costs_only_that_time() {
        let time = "9999-12-31T23:59:59.000000Z";
        let items = json!([
            {"metadata": {"name": "a"}, "spec": {"holderIdentity": "x"}},
            {"metadata": {"name": "b"}, "spec": {"holderIdentity": "x", "renewTime": time}},
            {"metadata": {"name": "c"}, "spec": {"holderIdentity": "x", "acquireTime": time}},
            {"metadata": {"name": "d", "managedFields": [{"time": time}]}, "spec": {"holderIdentity": "x"}},
            {"metadata": {"name": "e", "deletionTimestamp": time}, "spec": {"holderIdentity": "x"}},
        ]);
        let listing: Listing = serde_json::from_str(&json!({"items": items}).to_string()).unwrap();
        assert!(listing.items.iter().map(|it| it.is_damaged).eq([false, true, true, true, true]));
        assert!(listing.items.iter().all(|it| format::holder(&it.lease) == Some("x")));
    }
}
