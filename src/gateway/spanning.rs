//! Finds the side on which a listing or an upload began. The replica that saw it begin may have been another.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};

use super::links::Links;
use super::memo::Memo;
use super::request::{Cursor, Operation};
use super::switchboard::{Place, View};
use crate::api::Flavor;
use crate::api::switch::Side;
use crate::core::history::Versioning;
use crate::engine::executor::Local;
use crate::store::{self, Bucket};

const MINIO_MARK: &str = "[minio_cache:";
/// After this, a version's id in a cursor is taken to be the clients' side's with no question.
const LISTING_LIFE: Duration = Duration::from_secs(3600);
/// After this, a bare key is taken for a place that the client has chosen.
const MARKER_LIFE: Duration = Duration::from_secs(300);
const PATIENCE: Duration = Duration::from_secs(5);

impl View {
    pub fn place(&self, side: Side) -> Place {
        self.target.clone().filter(|_| side == Side::Target)
    }
}

fn bucket_of(operation: &Operation) -> Bucket {
    Bucket { name: operation.bucket.clone(), versioning: Versioning::Enabled, ..Bucket::default() }
}

/// Whether a store of this kind can have given the cursor, and would read it rightly.
fn is_understood_by(cursor: &Cursor, flavor: Option<Flavor>) -> bool {
    let decoded = |text: &str| BASE64_STANDARD.decode(text).ok().and_then(|bytes| String::from_utf8(bytes).ok());
    let maker = match cursor {
        Cursor::Marker(key, _) if key.contains(MINIO_MARK) => Some(Flavor::MinIO),
        // Any client may choose where to begin.
        Cursor::Marker(..) => return true,
        Cursor::Token(token) if decoded(token).is_some_and(|text| text.contains(MINIO_MARK)) => Some(Flavor::MinIO),
        Cursor::Token(token) if token.strip_prefix(['[', ']']).and_then(decoded).is_some() => Some(Flavor::Garage),
        Cursor::Token(_) => None,
    };
    // The others' tokens are keys.
    maker == flavor.filter(|flavor| matches!(flavor, Flavor::MinIO | Flavor::Garage))
}

/// `None` if the clients' side can go on with it.
pub async fn side_of_listing(links: &Links, view: &View, operation: &Operation, cursor: &Cursor) -> Option<Side> {
    let (since_switch, old) = (view.since_switch?, view.clients.other());
    let flavor = |side| links.known(&view.place(side)).and_then(|link| link.flavor());
    let (ours, theirs) = (flavor(view.clients), flavor(old));
    if ours.is_some() && !is_understood_by(cursor, ours) && (theirs.is_none() || is_understood_by(cursor, theirs)) {
        return Some(old);
    }
    // SeaweedFS lists in another order, and MinIO marks the cursors that it gives.
    let is_plain = matches!(cursor, Cursor::Marker(key, _) if !key.contains(MINIO_MARK));
    if is_plain
        && (ours, theirs) == (Some(Flavor::MinIO), Some(Flavor::SeaweedFS))
        && since_switch < MARKER_LIFE
        && view.has_old_side
    {
        return Some(old);
    }
    let Cursor::Marker(key, Some(id)) = cursor else { return None };
    if since_switch > LISTING_LIFE || key.contains(MINIO_MARK) && flavor(old) != Some(Flavor::MinIO) {
        return None;
    }
    let key = key.split(MINIO_MARK).next().unwrap_or_default();
    let has = async |side| {
        let asking =
            async { links.get(&view.place(side)).await?.store().await?.entry(&bucket_of(operation), key, id).await };
        matches!(tokio::time::timeout(PATIENCE, asking).await, Ok(Ok(Some(_))))
    };
    (!has(view.clients).await && has(old).await).then_some(old)
}

pub struct Uploads(Memo<[u8; 32], Side>);

impl Default for Uploads {
    fn default() -> Self {
        Self(Memo::new(LISTING_LIFE))
    }
}

impl Uploads {
    /// `None` if a side that may have it cannot be asked.
    pub async fn side_of(&self, links: &Links, view: &View, operation: &Operation, id: &str) -> Option<Side> {
        if !view.has_old_side {
            return Some(view.clients);
        }
        let name = Sha256::digest(serde_json::json!([operation.bucket, operation.key, id]).to_string()).into();
        if let Some(side) = self.0.get(&name) {
            return Some(side);
        }
        let has = async |side| {
            let asking = async {
                let link = links.get(&view.place(side)).await?;
                let uploads =
                    Local::uploads_of(link.store().await?.as_ref(), &bucket_of(operation), &operation.key).await?;
                store::Result::Ok(uploads.iter().any(|upload| upload.id == id))
            };
            tokio::time::timeout(PATIENCE, asking).await.ok()?.ok()
        };
        let mut is_known = true;
        for side in [view.clients, view.clients.other()] {
            match has(side).await {
                Some(true) => return Some(self.0.put(name, side)),
                answer => is_known &= answer.is_some(),
            }
        }
        is_known.then_some(view.clients)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cursor_goes_only_to_a_store_that_reads_it_rightly() {
        use Flavor::{Garage, MinIO, SeaweedFS};
        let marked = "a/b[minio_cache:v2,return:]";
        for (cursor, readers) in [
            (Cursor::Token(BASE64_STANDARD.encode(marked)), [true, false, false]),
            (Cursor::Marker(marked.into(), None), [true, false, false]),
            (Cursor::Token("abcd".into()), [false, true, false]),
            (Cursor::Token("]YS9i".into()), [false, false, true]),
            (Cursor::Marker("a/b".into(), None), [true, true, true]),
        ] {
            assert_eq!(
                [MinIO, SeaweedFS, Garage].map(|flavor| is_understood_by(&cursor, Some(flavor))),
                readers,
                "{cursor:?}"
            );
        }
    }
}
