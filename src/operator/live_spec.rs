//! A move's spec as the API server has it now, for the fence of each of its buckets.
//!
//! A read costs the API server time in step with the number of buckets. So the buckets that wait together share one.

use std::sync::Arc;

use tokio::sync::Mutex;
use tokio::time::Instant;

use super::cluster::{ApiError, Cluster, decode, is_live, version_of};
use super::move_spec::MoveSpec;
use super::shared::{Shared, get_or_make};
use crate::api::PolicyVersion;
use crate::api::blocker::SubjectRef;
use crate::api::decommission::PoolDecommission;

/// `None` once the move is deleted, and while it cannot be read.
type Answer = Result<Option<Arc<(PolicyVersion, MoveSpec)>>, ApiError>;

/// By the move's uid, for as long as one of its tasks runs.
#[derive(Default)]
pub struct LiveSpecs(Shared<String, LiveSpec>);

impl LiveSpecs {
    pub fn of(&self, namespace: &str, subject: &SubjectRef) -> Arc<LiveSpec> {
        get_or_make(&self.0, subject.uid.clone(), || {
            let (namespace, subject) = (namespace.to_owned(), subject.clone());
            Arc::new(LiveSpec { namespace, subject, reads: SharedRead(Mutex::default()) })
        })
    }
}

pub struct LiveSpec {
    namespace: String,
    subject: SubjectRef,
    reads: SharedRead<Answer>,
}

impl LiveSpec {
    /// What the move asks of this bucket.
    pub async fn hash_for(&self, cluster: &Cluster, bucket: &str) -> Result<Option<i64>, ApiError> {
        let answer = self.reads.get(|before| Box::pin(self.read(cluster, before))).await?;
        Ok(answer.map(|live| live.1.hash_for(bucket)))
    }

    /// The spec itself is read only after an edit.
    async fn read(&self, cluster: &Cluster, before: Option<Answer>) -> Answer {
        let SubjectRef { name, uid, .. } = &self.subject;
        let live = cluster.metadata::<PoolDecommission>(&self.namespace, name).await?;
        let Some(live) = live.as_ref().map(version_of).filter(|live| live.uid == *uid) else { return Ok(None) };
        if let Some(known) = before.and_then(Result::ok).flatten().filter(|known| known.0 == live) {
            return Ok(Some(known));
        }
        // It may have been edited once more, and then this read is the fresher one.
        let whole = cluster.call(cluster.raw::<PoolDecommission>(Some(&self.namespace)).get(name)).await?;
        let of = decode::<PoolDecommission>(whole).ok();
        let of = of.filter(|of| of.metadata.uid.as_ref() == Some(uid) && is_live(&of.metadata));
        Ok(of.map(|of| Arc::new((version_of(&of.metadata), MoveSpec::of(&of.spec)))))
    }
}

/// One read at a time. It holds the last answer, and when that read was begun.
struct SharedRead<T>(Mutex<Option<(Instant, T)>>);

impl<T: Clone> SharedRead<T> {
    /// The answer of a read that was begun after this call, so it is as fresh as one of the caller's own.
    async fn get<F: Future<Output = T>>(&self, read: impl FnOnce(Option<T>) -> F) -> T {
        let asked = Instant::now();
        let mut last = self.0.lock().await;
        match last.clone() {
            Some((begun, answer)) if begun > asked => answer,
            before => last.insert((Instant::now(), read(before.map(|(_, answer)| answer)).await)).1.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures::future::join_all;
    use tokio::time::{sleep, timeout};

    use super::*;

    /// Asks after `delay` ms. A read takes 100 ms, and answers with the time at which it was begun.
    async fn ask(reads: &SharedRead<u128>, start: Instant, delay: u64) -> u128 {
        sleep(Duration::from_millis(delay)).await;
        let read = |_| async {
            let begun = start.elapsed().as_millis();
            sleep(Duration::from_millis(100)).await;
            begun
        };
        reads.get(read).await
    }

    #[tokio::test(start_paused = true)]
    async fn those_who_wait_together_share_a_read_that_is_begun_after_they_asked() {
        let (reads, start) = (SharedRead(Mutex::default()), Instant::now());
        let answers = join_all([0, 10, 50, 99, 150, 400].map(|delay| ask(&reads, start, delay))).await;
        assert_eq!(answers, [0, 100, 100, 100, 200, 400]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_read_that_is_abandoned_answers_nobody() {
        let (reads, start) = (SharedRead(Mutex::default()), Instant::now());
        let abandoned = timeout(Duration::from_millis(150), ask(&reads, start, 10));
        let (first, abandoned, last) = tokio::join!(ask(&reads, start, 0), abandoned, ask(&reads, start, 20));
        assert_eq!((first, abandoned.ok(), last), (0, None, 150));
    }
}
