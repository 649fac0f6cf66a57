//! Turns a filer's events, which are about paths, into changes to a bucket's keys.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use jiff::Timestamp;

use super::{Filer, Filers, UPLOADS_FOLDER, VERSIONS_SUFFIX, is_upload_id, wire};
use crate::store::{Change, ChangeKind, ChangeLog, LogItem, Result, rejected};

struct Log {
    filers: Vec<Arc<Filer>>,
    retention: Option<Duration>,
}

/// Sends nothing yet. It fails only on an address or TLS material that cannot be used.
pub fn change_log(filers: &Filers, retention: Option<Duration>) -> Result<Arc<dyn ChangeLog>> {
    let each = filers.addresses.iter().map(|address| Filer::new(address, filers.tls.as_ref()).map(Arc::new));
    Ok(Arc::new(Log { filers: each.collect::<Result<_>>()?, retention }))
}

impl ChangeLog for Log {
    fn filers(&self) -> Vec<String> {
        self.filers.iter().map(|filer| filer.address.clone()).collect()
    }

    fn retention(&self) -> Option<Duration> {
        self.retention
    }

    fn follow(&self, filer: &str, bucket: &str, after: Timestamp) -> BoxStream<'static, Result<LogItem>> {
        let filer = self.filers.iter().find(|known| known.address == filer).cloned();
        stream::once(subscribe(filer, bucket.to_owned(), after)).try_flatten().boxed()
    }
}

async fn subscribe(
    filer: Option<Arc<Filer>>,
    bucket: String,
    after: Timestamp,
) -> Result<BoxStream<'static, Result<LogItem>>> {
    let filer = filer.ok_or_else(|| rejected("the pool does not name this filer"))?;
    let settings = filer.configuration().await?;
    let root = format!("{}/{bucket}/", settings.dir_buckets.trim_end_matches('/'));
    let request = wire::SubscribeMetadataRequest {
        client_name: "sluice".to_owned(),
        path_prefix: root.clone(),
        since_ns: after.as_nanosecond().clamp(1, i64::MAX.into()) as i64,
        client_id: (uuid::Uuid::new_v4().as_fields().0 >> 1).max(1) as i32,
    };
    // The filer sends no headers until it has an event, so `Opened` cannot wait for them.
    let mut client = filer.client.clone();
    let events =
        stream::once(async move { client.subscribe_local_metadata(request).await.map(tonic::Response::into_inner) });
    let items = (events.try_flatten().chain(stream::iter([Err(tonic::Status::unavailable(""))])))
        .map(move |event| event.map(|event| item(&root, &event)).map_err(|status| filer.failure(&status)));
    let opened = LogItem::Opened { signature: settings.signature.into() };
    let until_error =
        stream::try_unfold(items.boxed(), async |mut items| Ok(items.try_next().await?.map(|item| (item, items))));
    Ok(stream::iter([Ok(opened)]).chain(until_error).boxed())
}

fn item(root: &str, event: &wire::SubscribeMetadataResponse) -> LogItem {
    let position = Timestamp::from_nanosecond(event.ts_ns.into()).unwrap_or_default();
    match event.event_notification.as_ref().and_then(|notice| change(root, &event.directory, notice)) {
        Some(change) => LogItem::Change { position, change },
        None => LogItem::Passed { position },
    }
}

fn change(root: &str, directory: &str, notice: &wire::EventNotification) -> Option<Change> {
    let (old, new) = (notice.old_entry.as_ref(), notice.new_entry.as_ref());
    let entry = new.or(old)?;
    let parent = if new.is_some() && !notice.new_parent_path.is_empty() { &notice.new_parent_path } else { directory };
    let folder = format!("{}/", parent.trim_end_matches('/')).strip_prefix(root)?.to_owned();
    if let Some(below) = folder.strip_prefix(UPLOADS_FOLDER).and_then(|rest| rest.strip_prefix('/'))
        && is_upload_id(if below.is_empty() { &entry.name } else { below })
    {
        let key = entry.text("key").filter(|_| below.is_empty() && entry.is_directory && old.is_none())?;
        return Some(Change { key: key.trim_start_matches('/').to_owned(), kind: ChangeKind::Upload });
    }
    let versions_of = folder.trim_end_matches('/').strip_suffix(VERSIONS_SUFFIX).filter(|_| entry.is_version());
    let key = match versions_of {
        _ if !old.into_iter().chain(new).any(wire::Entry::is_object) => return None,
        Some(key) => key.to_owned(),
        None => format!("{folder}{}{}", entry.name, if entry.is_directory { "/" } else { "" }),
    };
    let kind = match (old, new) {
        (_, None) => ChangeKind::Removal,
        (_, Some(new)) if !new.is_object() => ChangeKind::Removal,
        (Some(old), Some(new)) if old.name == new.name && parent == directory => {
            // A version is never rewritten. Anything else was, if its time or bytes changed.
            if versions_of.is_some() || old.attributes == new.attributes { ChangeKind::Edit } else { ChangeKind::Write }
        }
        _ => ChangeKind::Write,
    };
    Some(Change { key, kind })
}
