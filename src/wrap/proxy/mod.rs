//! The API server as the operator sees it.

mod claims;
mod copies;
mod delivery;
mod election;
mod forward;
mod freshness;
mod futile;
mod listing;
mod outbox;
mod pages;
mod relay;
mod request;
mod server;
mod tally;
mod websocket;

pub(super) use self::server::serve;
