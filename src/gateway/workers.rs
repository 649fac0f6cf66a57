//! The threads that serve clients. A connection stays on one, with its connections to the pools, since handing each
//! request from thread to thread would cost a fifth more CPU.

use std::future::pending;
use std::num::NonZero;
use std::sync::Arc;
use std::{io, thread};

use tokio::runtime::{Builder, Handle};

/// Each has its own idle connections to the pools. More cores are better given to more replicas.
const MAX_THREADS: usize = 8;

/// A connection keeps its clone, so the count of clones is the thread's load.
pub struct Workers(Vec<Arc<Handle>>);

impl Workers {
    /// One for each core. They run until the process ends.
    pub fn start() -> io::Result<Self> {
        let start = |_| {
            let runtime = Builder::new_current_thread().enable_all().build()?;
            let handle = Arc::new(runtime.handle().clone());
            thread::Builder::new().name("gateway".into()).spawn(move || runtime.block_on(pending::<()>()))?;
            Ok(handle)
        };
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        (0..cores.min(MAX_THREADS)).map(start).collect::<io::Result<_>>().map(Self)
    }

    /// The caller's own runtime, for what must not wait behind clients.
    pub fn here() -> Self {
        Self(vec![Arc::new(Handle::current())])
    }

    pub fn least_busy(&self) -> Arc<Handle> {
        self.0.iter().min_by_key(|handle| Arc::strong_count(handle)).expect("there is at least one").clone()
    }
}
