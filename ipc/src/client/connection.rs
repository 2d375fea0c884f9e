//! Connecting, and the calls that change or describe the topology.

use super::dialer::Dialer;
use super::session::unexpected;
use super::wait::HostedRouter;
use super::{Consumer, Publisher, Route};
use crate::control::{Reply, Request};
use crate::declarations::{Binding, DeleteIf, Exchange, Queue};
use crate::error::{Refusal, Result};
use crate::reports::{
    ClientStatus, DeclaredQueue, ExchangeStatus, Explanation, ImportReport, QueueStatus, RouterStatus,
};
use crate::shm::backoff::WaitStrategy;
use crate::shm::memory::Paging;
use crate::table::Table;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// Far longer than a daemon takes that is merely busy.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

/// How to reach the daemon.
#[derive(Clone, Debug)]
pub struct ConnectOptions {
    pub(super) socket: Option<PathBuf>,
    pub(super) vhost: String,
    pub(super) name: String,
    pub(super) wait: WaitStrategy,
    pub(super) timeout: Duration,
    pub(super) reconnect: Option<Duration>,
    pub(super) router: Option<u32>,
    pub(super) paging: Paging,
    pub(super) hosted: Option<Arc<dyn HostedRouter>>,
}

impl Default for ConnectOptions {
    fn default() -> Self {
        let program = std::env::current_exe().ok().and_then(|path| Some(path.file_name()?.to_str()?.to_owned()));
        ConnectOptions {
            socket: None,
            vhost: "/".into(),
            name: program.unwrap_or_default(),
            wait: Default::default(),
            timeout: DEFAULT_TIMEOUT,
            reconnect: None,
            router: None,
            paging: Paging::default(),
            hosted: None,
        }
    }
}

impl ConnectOptions {
    /// The daemon's socket. By default `$RINGWAY_SOCKET`, or else this user's default socket.
    pub fn socket(self, path: impl Into<PathBuf>) -> Self {
        ConnectOptions { socket: Some(path.into()), ..self }
    }

    /// The virtual host. By default `/`.
    pub fn vhost(self, vhost: impl Into<String>) -> Self {
        ConnectOptions { vhost: vhost.into(), ..self }
    }

    /// The name that `ringway list clients` shows. By default the program's.
    pub fn name(self, name: impl Into<String>) -> Self {
        ConnectOptions { name: name.into(), ..self }
    }

    /// How this connection's publishers and consumers wait.
    pub fn wait_strategy(self, wait: WaitStrategy) -> Self {
        ConnectOptions { wait, ..self }
    }

    /// When this connection's publishers and consumers get their pages. If the daemon prefaults, so do they.
    pub fn paging(self, paging: Paging) -> Self {
        ConnectOptions { paging, ..self }
    }

    /// How long a call waits for the daemon's answer before it fails with
    /// [`Error::TimedOut`](crate::Error::TimedOut). A minute by default; `Duration::MAX` waits for
    /// ever. An import gets four seconds more for each MiB.
    pub fn timeout(self, timeout: Duration) -> Self {
        ConnectOptions { timeout, ..self }
    }

    /// If the daemon goes away, calls wait up to `timeout` for a new one, and the connection then goes on
    /// with its publishers, routes and consumers. What it had declared and not deleted is declared again.
    ///
    /// A publisher is told what may be lost by [`Error::Unconfirmed`](crate::Error::Unconfirmed).
    /// The first connection is not waited for.
    pub fn reconnect(self, timeout: Duration) -> Self {
        ConnectOptions { reconnect: Some(timeout), ..self }
    }

    /// Has this router, counting from 0, read the connection's publishers. By default each gets the router
    /// that has the fewest. A daemon with fewer routers counts round them.
    ///
    /// A message is quickest when its publisher and [its queue](Queue::router) are on the same one.
    pub fn router(self, router: u32) -> Self {
        ConnectOptions { router: Some(router), ..self }
    }

    /// Has publishers and consumers turn `router` while they wait. For an embedded daemon's use.
    #[doc(hidden)]
    pub fn turning(self, router: Arc<dyn HostedRouter>) -> Self {
        ConnectOptions { hosted: Some(router), ..self }
    }

    /// Connects.
    pub fn open(&self) -> Result<Connection> {
        Ok(Connection { dialer: Arc::new(Dialer::open(self)?) })
    }
}

/// A connection to one virtual host of the daemon.
///
/// Clones share it, also across threads. It closes when the last clone, publisher, consumer and
/// route is dropped. Every call first lets the daemon route what this connection has committed, and
/// a change holds for all that anyone publishes after the call returns.
#[derive(Clone)]
pub struct Connection {
    pub(super) dialer: Arc<Dialer>,
}

/// Makes a call and unpacks the one kind of reply that it has.
macro_rules! call {
    ($connection:expr, $request:expr => $variant:ident) => {
        match $connection.dialer.call(&$request)? {
            Reply::$variant(value) => Ok(value),
            other => Err(unexpected(&other)),
        }
    };
}

impl Connection {
    /// Connects with the default [`ConnectOptions`].
    pub fn open() -> Result<Connection> {
        Connection::options().open()
    }

    /// The default options, to change and then [`open`](ConnectOptions::open).
    pub fn options() -> ConnectOptions {
        ConnectOptions::default()
    }

    /// The largest body that this daemon takes.
    pub fn max_message_bytes(&self) -> usize {
        self.dialer.max_message_bytes.load(Relaxed)
    }

    /// The largest definitions file that this daemon takes.
    pub fn max_request_bytes(&self) -> usize {
        self.dialer.max_request_bytes.load(Relaxed)
    }

    /// Opens a publisher, with a ring of its own. Use one for each thread.
    pub fn publisher(&self) -> Result<Publisher> {
        Publisher::open(&self.dialer)
    }

    /// Starts to consume a queue. Several consumers of one queue take turns.
    pub fn consume(&self, queue: &str) -> Result<Consumer> {
        self.consume_with(queue, Default::default())
    }

    /// Registers an exchange and a routing key, so that messages carry a small number in their
    /// place and the router matches them once. The route follows changes to the bindings.
    pub fn prepare(&self, exchange: &str, routing_key: &str) -> Result<Route> {
        Route::prepare(&self.dialer, exchange, routing_key)
    }

    /// Creates an exchange, or checks that it exists with these settings.
    /// Takes `(name, type)` or an [`Exchange`].
    pub fn declare_exchange(&self, exchange: impl Into<Exchange>) -> Result<()> {
        self.command(Request::DeclareExchange(exchange.into()))
    }

    /// Creates a queue, or checks that it exists with these settings. Takes a name or a [`Queue`].
    pub fn declare_queue(&self, queue: impl Into<Queue>) -> Result<DeclaredQueue> {
        call!(self, Request::DeclareQueue(queue.into()) => Declared)
    }

    /// What a queue is called now that [`Connection::declare_queue`] gave this name. That changes only
    /// if the daemon chose the name, and the connection has reconnected since.
    pub fn present_queue_name(&self, declared_name: &str) -> String {
        let present = self.dialer.declared(|declared| declared.present_name(declared_name));
        present.flatten().unwrap_or_else(|| declared_name.into())
    }

    /// Adds a binding, unless it exists. Takes `(exchange, queue, key)` or a [`Binding`].
    pub fn bind(&self, binding: impl Into<Binding>) -> Result<()> {
        self.command(Request::Bind(binding.into()))
    }

    /// Removes the binding that has exactly this key and these arguments. Returns whether there was one.
    pub fn unbind(&self, binding: impl Into<Binding>) -> Result<bool> {
        call!(self, Request::Unbind(binding.into()) => Count).map(|removed| removed > 0)
    }

    /// Deletes an exchange and its bindings, if it exists.
    pub fn delete_exchange(&self, name: &str) -> Result<()> {
        self.delete_exchange_if(name, DeleteIf::default())
    }

    /// Like [`Connection::delete_exchange`], on a condition.
    pub fn delete_exchange_if(&self, name: &str, condition: DeleteIf) -> Result<()> {
        self.command(Request::DeleteExchange(name.into(), condition))
    }

    /// Deletes a queue and its bindings, if it exists. Returns how many ready messages went with it.
    pub fn delete_queue(&self, name: &str) -> Result<u64> {
        self.delete_queue_if(name, DeleteIf::default())
    }

    /// Like [`Connection::delete_queue`], on a condition.
    pub fn delete_queue_if(&self, name: &str, condition: DeleteIf) -> Result<u64> {
        call!(self, Request::DeleteQueue(name.into(), condition) => Count)
    }

    /// Drops a queue's ready messages, and returns their number. Those in a consumer's ring stay.
    pub fn purge(&self, queue: &str) -> Result<u64> {
        call!(self, Request::Purge(queue.into()) => Count)
    }

    /// Creates a virtual host, unless it exists.
    pub fn declare_vhost(&self, name: &str) -> Result<()> {
        self.command(Request::DeclareVhost(name.into()))
    }

    /// Deletes a virtual host and all that is in it. No client may be connected to it.
    pub fn delete_vhost(&self, name: &str) -> Result<()> {
        self.command(Request::DeleteVhost(name.into()))
    }

    /// Adds what a RabbitMQ definitions file declares: all of it or, on an error, none. Entries that
    /// name no virtual host go to `vhost`. With `strict`, a warning is an error.
    pub fn import(&self, json: String, vhost: &str, strict: bool) -> Result<ImportReport> {
        self.dialer.session()?.check_request_size(json.len())?;
        call!(self, Request::Import { json, vhost: vhost.into(), strict } => Imported)
    }

    /// Deletes a policy, or an `operator` policy, that was imported. Returns whether there was one.
    pub fn delete_policy(&self, name: &str, operator: bool) -> Result<bool> {
        call!(self, Request::DeletePolicy { name: name.into(), operator } => Count).map(|removed| removed > 0)
    }

    /// The definitions of every virtual host, as RabbitMQ's JSON.
    pub fn export(&self) -> Result<String> {
        call!(self, Request::Export => Text)
    }

    /// The names of all virtual hosts.
    pub fn vhosts(&self) -> Result<Vec<String>> {
        call!(self, Request::ListVhosts => Names)
    }

    /// The exchanges, by name.
    pub fn exchanges(&self) -> Result<Vec<ExchangeStatus>> {
        call!(self, Request::ListExchanges => Exchanges)
    }

    /// The queues, by name.
    pub fn queues(&self) -> Result<Vec<QueueStatus>> {
        call!(self, Request::ListQueues(None) => Queues)
    }

    /// One queue.
    pub fn queue(&self, name: &str) -> Result<QueueStatus> {
        let mut found = call!(self, Request::ListQueues(Some(name.into())) => Queues)?;
        Ok(found.pop().ok_or_else(|| Refusal::NoSuchQueue(name.into()))?)
    }

    /// The bindings, apart from the default exchange's implicit ones.
    pub fn bindings(&self) -> Result<Vec<Binding>> {
        call!(self, Request::ListBindings => Bindings)
    }

    /// The connections to every virtual host, this one included.
    pub fn clients(&self) -> Result<Vec<ClientStatus>> {
        call!(self, Request::ListClients => Clients)
    }

    /// The daemon's routers, in the order of their numbers.
    pub fn routers(&self) -> Result<Vec<RouterStatus>> {
        call!(self, Request::ListRouters => Routers)
    }

    /// Where such a message would go, and why. Nothing is published.
    pub fn explain(&self, exchange: &str, routing_key: &str, headers: Table) -> Result<Explanation> {
        call!(self, Request::Explain { exchange: exchange.into(), key: routing_key.into(), headers } => Explained)
    }

    fn command(&self, request: Request) -> Result<()> {
        self.dialer.call(&request).map(drop)
    }
}

impl std::fmt::Debug for Connection {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Connection").finish_non_exhaustive()
    }
}
