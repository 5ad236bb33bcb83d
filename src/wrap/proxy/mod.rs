//! The API server as the operator sees it.

mod claims;
mod delivery;
mod election;
mod forward;
mod listing;
mod outbox;
mod own_address;
mod pages;
mod relay;
mod request;
mod server;

pub(super) use self::server::serve;
