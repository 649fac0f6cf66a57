//! The in-memory store's documents. They are kept apart from its buckets, as no client sees them.

use async_trait::async_trait;
use bytes::Bytes;
use md5::{Digest, Md5};

use super::{Memory, Op};
use crate::store::{Documents, Result};

#[async_trait]
impl Documents for Memory {
    async fn documents(&self, _: &str, prefix: &str) -> Result<Vec<(String, String)>> {
        let owned = prefix.to_owned();
        self.call((Op::ReadDocument, prefix), move |store, _| {
            let state = store.shared.state.lock();
            let found = state.documents.iter().filter(|(name, _)| name.starts_with(&owned));
            Ok(found.map(|(name, document)| (name.clone(), hex::encode(Md5::digest(document)))).collect())
        })
        .await
    }

    async fn document(&self, _: &str, name: &str) -> Result<Option<Bytes>> {
        let owned = name.to_owned();
        self.call((Op::ReadDocument, name), move |store, _| {
            Ok(store.shared.state.lock().documents.get(&owned).cloned())
        })
        .await
    }

    async fn put_document(&self, _: &str, name: &str, document: Bytes) -> Result<()> {
        let owned = name.to_owned();
        self.call((Op::WriteDocument, name), move |store, _| {
            store.shared.state.lock().documents.insert(owned, document);
            Ok(())
        })
        .await
    }

    async fn remove_document(&self, _: &str, name: &str) -> Result<()> {
        let owned = name.to_owned();
        self.call((Op::WriteDocument, name), move |store, _| {
            store.shared.state.lock().documents.remove(&owned);
            Ok(())
        })
        .await
    }
}
