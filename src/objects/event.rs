//! core/v1 Events.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};

const MESSAGE_BYTES: usize = 1024;

/// What an Event says.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "the fields are an Event's")]
pub struct Notice {
    pub is_warning: bool,
    pub reason: String,
    pub message: String,
    /// Notices with the same subject, reason and cause are one Event. By default, the message.
    pub cause: String,
    /// How often the cause has occurred.
    pub count: i32,
}

impl Notice {
    /// A long message is cut.
    pub fn normal(reason: impl Into<String>, message: impl Into<String>) -> Self {
        let mut message = message.into();
        message.truncate(message.floor_char_boundary(MESSAGE_BYTES));
        Self { is_warning: false, reason: reason.into(), cause: message.clone(), message, count: 1 }
    }

    /// Likewise.
    pub fn warning(reason: impl Into<String>, message: impl Into<String>) -> Self {
        Self { is_warning: true, ..Self::normal(reason, message) }
    }

    /// Names the occurrence, where the message could vary for one or repeat for two.
    pub fn caused_by(self, cause: impl ToString) -> Self {
        Self { cause: cause.to_string(), ..self }
    }

    /// The Event called `name`, dated now.
    pub fn to_event(&self, name: String, about: &ObjectReference, component: &str) -> Event {
        let now = Time(Timestamp::now());
        Event {
            metadata: ObjectMeta { name: Some(name), ..ObjectMeta::default() },
            involved_object: about.clone(),
            type_: Some(if self.is_warning { "Warning" } else { "Normal" }.into()),
            reason: Some(self.reason.clone()),
            message: Some(self.message.clone()),
            count: Some(self.count),
            first_timestamp: Some(now.clone()),
            last_timestamp: Some(now),
            source: Some(EventSource { component: Some(component.into()), host: None }),
            reporting_component: Some(component.into()),
            ..Event::default()
        }
    }
}
