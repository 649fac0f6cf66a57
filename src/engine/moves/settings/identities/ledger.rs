//! Which of the target's identities a move has made, and how it left them. All others are never written.
//!
//! The record is in the target's bucket of routes, so that every bucket's task and every later move has it.

use std::collections::{BTreeMap, BTreeSet};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde::{Deserialize, Serialize};
use tracing::info;

use crate::core::access::mirror::{Mirror, retired};
use crate::core::access::tenant::{Identity, Name, Tenant};
use crate::engine::moves::settings::Fitting;
use crate::engine::routing::Book;
use crate::store;

const BUCKET: &str = "bucket/";

#[derive(Default, Serialize, Deserialize)]
struct Entry {
    /// A keyed digest of what was written. With none, a write is under way, and whatever the target has is the move's.
    seal: Option<String>,
}

pub struct Ledger<'a> {
    fitting: Fitting<'a>,
    /// `None` for a plan with no cluster, of a move that has not begun.
    book: Option<Book>,
    pub names: BTreeSet<Name>,
    /// The target's name for each bucket of this move, and of earlier ones that copied identities.
    pub buckets: BTreeMap<String, String>,
}

fn path((kind, name): &Name) -> String {
    format!("{kind}/{}", BASE64_URL_SAFE_NO_PAD.encode(name))
}

fn name_at(path: &str) -> Option<Name> {
    let (kind, name) = path.split_once('/')?;
    Some((kind.parse().ok()?, String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(name).ok()?).ok()?))
}

impl<'a> Ledger<'a> {
    pub async fn open(fitting: Fitting<'a>, deployment: &str) -> store::Result<Self> {
        let job = &fitting.task.job;
        let (book, own) = (
            job.gateways.as_ref().map(|it| it.books[1].of_identities(deployment)),
            format!("{BUCKET}{}={}", job.status.name, job.status.target_name),
        );
        let paths = if let Some(book) = &book { book.paths().await? } else { Vec::new() };
        if let Some(book) = book.as_ref().filter(|_| fitting.writes && !paths.contains(&own)) {
            book.write(&own, &Entry::default()).await?;
        }
        let earlier = paths.iter().filter_map(|path| path.strip_prefix(BUCKET)?.split_once('='));
        let moved =
            job.moved_buckets.iter().map(|name| (name.as_str(), job.target_names.get(name).unwrap_or(name).as_str()));
        let buckets = earlier.chain(moved).map(|(from, to)| (from.to_owned(), to.to_owned())).collect();
        Ok(Self { fitting, book, names: paths.iter().filter_map(|path| name_at(path)).collect(), buckets })
    }

    /// What the target lacks, in an order in which it can be written. What loses its rights comes first.
    pub fn changes(&self, mirror: &Mirror, target: &Tenant) -> Vec<(Name, Identity)> {
        let gone = self.names.iter().filter(|name| !mirror.wanted.contains_key(*name));
        let gone = gone.filter_map(|name| Some((name.clone(), retired(name.0, target.identities.get(name)?))));
        gone.chain(mirror.wanted.clone())
            .filter(|(name, wanted)| {
                target.identities.get(name) != Some(wanted) && (wanted.is_disabled || !mirror.frozen.contains(name))
            })
            .collect()
    }

    /// Gives why it is left as it is, if someone has changed it on the target. To have only disabled it is no conflict.
    pub async fn write(
        &self,
        name: &Name,
        wanted: &Identity,
        present: Option<&Identity>,
    ) -> store::Result<Option<&'static str>> {
        let (Some(book), to, path) = (&self.book, &self.fitting.task.job.target, path(name)) else { return Ok(None) };
        let seal = |identity: &Identity| to.seal(&serde_json::json!([name.1, identity]).to_string());
        let before = if self.names.contains(name) { book.record::<Entry>(&path).await? } else { None };
        if let Some(written) = before
            .as_ref()
            .and_then(|entry| entry.seal.clone())
            .filter(|it| present.and_then(seal).as_ref() != Some(it))
        {
            let is_settled = present.is_some_and(|it| it.is_disabled) && seal(wanted) == Some(written);
            return Ok((!is_settled).then_some("someone has changed or deleted it on the target, which is left alone"));
        }
        if !self.fitting.writes {
            return Ok(None);
        }
        book.write(&path, &Entry::default()).await?;
        let written = to.put_identity(name, wanted, present).await;
        if written.is_ok() {
            info!(kind = %name.0, name = ?name.1, "identity copied");
            book.write(&path, &Entry { seal: seal(wanted) }).await?;
        } else if before.is_none()
            && written.as_ref().is_err_and(|error| !error.is_transient())
            && !to.tenant(&[&name.1]).await?.identities.contains_key(name)
        {
            // Someone may now make it by hand.
            book.forget(&path).await?;
        }
        written.map(|()| None)
    }
}
