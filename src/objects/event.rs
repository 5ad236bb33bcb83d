//! core/v1 Events.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};

/// What an Event says.
#[derive(Clone, Debug, PartialEq)]
pub struct Notice {
    /// Its type is `Warning`, not `Normal`.
    pub is_warning: bool,
    /// One word in CamelCase.
    pub reason: String,
    /// For people.
    pub message: String,
}

impl Notice {
    /// The Event called `name` for its first occurrence, now.
    pub fn to_event(&self, name: String, about: &ObjectReference, component: &str) -> Event {
        let now = Time(Timestamp::now());
        Event {
            metadata: ObjectMeta { name: Some(name), ..ObjectMeta::default() },
            involved_object: about.clone(),
            type_: Some(if self.is_warning { "Warning" } else { "Normal" }.into()),
            reason: Some(self.reason.clone()),
            message: Some(self.message.clone()),
            count: Some(1),
            first_timestamp: Some(now.clone()),
            last_timestamp: Some(now),
            source: Some(EventSource { component: Some(component.into()), host: None }),
            reporting_component: Some(component.into()),
            ..Event::default()
        }
    }
}
