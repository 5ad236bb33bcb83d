//! Decides which fault strikes which request.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{Fault, Proxy, Rule};
use crate::testbed::requests::{Attributes, Requests};

/// A client's connection.
#[derive(Clone)]
pub(super) struct Connection {
    serial: u64,
    /// Cancelling this resets the socket.
    pub(super) reset: CancellationToken,
    /// A partition has swallowed some of its bytes. No TLS stream survives a gap, so it carries nothing ever again.
    severed: Arc<AtomicBool>,
}

/// What has become of a response that is under way.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Flow {
    Relayed,
    Silenced,
    Ended,
}

struct Injected {
    requests: Requests,
    fault: Fault,
    rule: Rule,
    /// Connections up to this serial are older than the rule.
    last_old_connection: u64,
}

impl Injected {
    /// Whether the fault takes the whole connection, with HTTP/2's pings, rather than some requests.
    fn severs(&self, connection: &Connection) -> bool {
        let reaches = match self.fault {
            Fault::Partition => true,
            Fault::LoseUpstream => connection.serial <= self.last_old_connection,
            _ => false,
        };
        reaches && self.requests == Requests::all() && !self.rule.is_lifted()
    }

    fn applies_to_new(&self, request: &Attributes, connection: &Connection) -> bool {
        self.requests.matches(request)
            && match self.fault {
                Fault::SilenceOpen | Fault::DropEvents | Fault::Latency(_) | Fault::SlowRequest(_) => false,
                Fault::LoseUpstream => connection.serial <= self.last_old_connection,
                Fault::EndWatch | Fault::Drip => request.is_watch(),
                Fault::EndlessBody | Fault::OldRevision(_) => request.verb == "list",
                _ => true,
            }
    }

    fn effect_on_open(&self, request: &Attributes) -> Option<Flow> {
        let flow = match self.fault {
            Fault::Silence | Fault::SilenceOpen | Fault::LoseUpstream | Fault::Partition => Flow::Silenced,
            Fault::EndWatch if request.is_watch() => Flow::Ended,
            _ => return None,
        };
        self.requests.matches(request).then_some(flow)
    }

    fn delay(&self, open: &mut Open) {
        if let Fault::Latency(latency) = self.fault
            && self.requests.matches(&open.request)
            && self.rule.strike()
        {
            open.latencies.push((self.rule.clone(), latency));
        }
    }

    fn hold(&self, request: &Attributes) -> Duration {
        match self.fault {
            Fault::SlowRequest(hold) if self.requests.matches(request) && self.rule.strike() => hold,
            _ => Duration::ZERO,
        }
    }
}

struct Open {
    request: Attributes,
    connection: Connection,
    flow: watch::Sender<Flow>,
    latencies: Vec<(Rule, Duration)>,
}

#[derive(Default)]
struct State {
    serial: u64,
    injected: Vec<Injected>,
    open: BTreeMap<u64, Open>,
    counts: HashMap<Attributes, u64>,
    connections: u64,
    open_connections: usize,
}

impl State {
    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// Whether bytes sent on `connection` now are lost, which severs it for good. This is asked only when there
    /// are bytes to send, so a connection that is idle throughout a partition works afterwards, as a real one does.
    fn loses(&self, connection: &Connection) -> bool {
        let lost = self.injected.iter().any(|injected| injected.severs(connection));
        connection.severed.fetch_or(lost, Relaxed) || lost
    }

    /// The oldest rule that applies and is not spent takes the hit.
    fn strike(&self, applies: impl Fn(&Injected) -> bool) -> Option<Fault> {
        self.injected.iter().find(|injected| applies(injected) && injected.rule.strike()).map(|hit| hit.fault)
    }
}

/// A request may arrive just as a rule is injected. One lock covers the rules and the open requests, so the
/// rule meets that request either as an open one or as a new one, and never misses it.
#[derive(Clone, Default)]
pub(super) struct Rules(Arc<Mutex<State>>);

impl Proxy {
    /// Injects `fault` into `requests`, from the moment this returns. Where rules overlap, the oldest
    /// wins, but delays add to whatever else strikes.
    pub fn inject(&self, requests: Requests, fault: Fault) -> Rule {
        let mut state = self.rules.0.lock();
        let rule = Rule::new(&requests);
        let injected = Injected { requests, fault, rule: rule.clone(), last_old_connection: state.serial };
        for open in state.open.values_mut().filter(|open| *open.flow.borrow() == Flow::Relayed) {
            injected.delay(open);
            open.connection.severed.fetch_or(injected.severs(&open.connection), Relaxed);
            if let Some(flow) = injected.effect_on_open(&open.request)
                && rule.strike()
            {
                open.flow.send_replace(flow);
            }
        }
        state.injected.retain(|injected| !injected.rule.is_lifted());
        state.injected.push(injected);
        rule
    }

    /// As [`inject`](Self::inject), and ends the open watches among `requests`. So a fault that strikes only new
    /// requests need not wait for a watch to run its course, which can take a minute.
    pub fn inject_now(&self, requests: Requests, fault: Fault) -> Rule {
        let rule = self.inject(requests.clone(), fault);
        let state = self.rules.0.lock();
        let watches =
            state.open.values().filter(|open| open.request.is_watch() && requests.matches(&open.request));
        watches
            .filter(|open| *open.flow.borrow() == Flow::Relayed)
            .for_each(|open| _ = open.flow.send_replace(Flow::Ended));
        rule
    }

    /// Lifts every rule.
    pub fn lift_all(&self) {
        self.rules.0.lock().injected.drain(..).for_each(|injected| injected.rule.lift());
    }

    /// Resets the connection of every open watch, silent or not, and returns how many there were.
    pub fn reset_watches(&self) -> usize {
        let state = self.rules.0.lock();
        let watches = state.open.values().filter(|open| open.request.is_watch());
        watches.map(|open| open.connection.reset.cancel()).count()
    }

    /// How many such requests have arrived since the start, whether or not a fault struck them.
    pub fn count(&self, requests: Requests) -> u64 {
        let state = self.rules.0.lock();
        state.counts.iter().filter(|(request, _)| requests.matches(request)).map(|(_, count)| count).sum()
    }

    /// How many such requests are open now.
    pub fn count_open(&self, requests: Requests) -> usize {
        self.rules.0.lock().open.values().filter(|open| requests.matches(&open.request)).count()
    }

    /// How many connections it has accepted since the start.
    pub fn connections(&self) -> u64 {
        self.rules.0.lock().connections
    }

    /// How many of them are open now.
    pub fn open_connections(&self) -> usize {
        self.rules.0.lock().open_connections
    }
}

impl Rules {
    /// Whether what the proxy sends on this connection now is lost.
    pub(super) fn loses(&self, connection: &Connection) -> bool {
        self.0.lock().loses(connection)
    }

    pub(super) fn disconnect(&self) {
        self.0.lock().open_connections -= 1;
    }

    /// Counts a new connection, and returns it unless a full partition swallows it.
    pub(super) fn connect(&self) -> Option<Connection> {
        let mut state = self.0.lock();
        state.connections += 1;
        state.open_connections += 1;
        let everything = Requests::all();
        match state.strike(|injected| injected.fault == Fault::Partition && injected.requests == everything) {
            Some(_) => None,
            None => Some(Connection {
                serial: state.next_serial(),
                reset: CancellationToken::new(),
                severed: Arc::default(),
            }),
        }
    }

    /// Registers a new request, and says which fault strikes it.
    pub(super) fn begin(&self, request: Attributes, connection: &Connection) -> (Exchange, Option<Fault>) {
        let mut state = self.0.lock();
        *state.counts.entry(request.clone()).or_default() += 1;
        let fault = state.strike(|injected| injected.applies_to_new(&request, connection));
        let fault = if state.loses(connection) { Some(Fault::Partition) } else { fault };
        let hold = state
            .injected
            .iter()
            .map(|rule| rule.hold(&request))
            .fold(Duration::ZERO, Duration::saturating_add);
        let (serial, flow) = (state.next_serial(), watch::Sender::new(Flow::Relayed));
        let mut open = Open {
            request: request.clone(),
            connection: connection.clone(),
            flow: flow.clone(),
            latencies: Vec::new(),
        };
        state.injected.iter().for_each(|injected| injected.delay(&mut open));
        state.open.insert(serial, open);
        (Exchange { rules: self.clone(), serial, request, hold, connection: connection.clone(), flow }, fault)
    }
}

/// A request and its response. It counts as open until it is dropped.
pub(super) struct Exchange {
    rules: Rules,
    serial: u64,
    pub(super) request: Attributes,
    /// How long the request waits before anything is done with it.
    pub(super) hold: Duration,
    pub(super) connection: Connection,
    flow: watch::Sender<Flow>,
}

impl Exchange {
    pub(super) fn flow(&self) -> Flow {
        *self.flow.borrow()
    }

    /// How late a part of the response arrives if it sets out now.
    pub(super) fn latency(&self) -> Duration {
        let state = self.rules.0.lock();
        let latencies = state.open.get(&self.serial).into_iter().flat_map(|open| &open.latencies);
        let in_force = latencies.filter(|(rule, _)| !rule.is_lifted());
        in_force.fold(Duration::ZERO, |sum, (_, latency)| sum.saturating_add(*latency))
    }

    pub(super) fn silence(&self) {
        self.flow.send_replace(Flow::Silenced);
    }

    /// Runs `step`, unless a fault ends or silences the response first.
    pub(super) async fn unless_struck<T>(&self, step: impl Future<Output = T>) -> Option<T> {
        let mut flow = self.flow.subscribe();
        tokio::select! {
            biased;
            _ = flow.wait_for(|flow| *flow != Flow::Relayed) => None,
            output = step => Some(output),
        }
    }

    pub(super) fn drops_next_event(&self) -> bool {
        let applies =
            |rule: &Injected| rule.fault == Fault::DropEvents && rule.requests.matches(&self.request);
        self.rules.0.lock().strike(applies).is_some()
    }

    /// Resets the client's connection, which drops this future.
    pub(super) async fn reset<T>(&self) -> T {
        self.connection.reset.cancel();
        std::future::pending().await
    }

    /// Says nothing more. The future is dropped when the client hangs up.
    pub(super) async fn hang<T>(&self) -> T {
        self.silence();
        std::future::pending().await
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.rules.0.lock().open.remove(&self.serial);
    }
}
