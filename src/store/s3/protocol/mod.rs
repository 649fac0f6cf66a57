//! Plain S3: requests in a store's dialect, and their answers as it gave them. Vendors build their corrections on these.

pub mod acls;
pub mod attributes;
pub mod buckets;
pub mod checksums;
pub mod configs;
pub mod deletes;
pub mod objects;
pub mod ordered;
pub mod pages;
pub mod parts;
pub mod regions;
pub mod rows;
pub mod upload_tags;
pub mod uploads;
pub mod writes;

use http::Method;

use super::client::{Client, Request, Resource};
use crate::core::history::{History, NULL_ID, Versioning};
use crate::store::dialect::Dialect;
use crate::store::{Bucket, Result, rejected};

/// One task's view of a store.
#[derive(Clone)]
pub struct View {
    pub client: Client,
    pub dialect: Dialect,
    /// The most entries asked for in one listing request.
    pub page_size: usize,
    /// Listings need not carry attributes.
    pub bare: bool,
    /// No listing that may leave keys out stands in for one that has failed.
    pub strict: bool,
}

impl View {
    pub fn empty_history(&self, bucket: &Bucket, key: &str) -> History {
        History::empty(key, self.dialect.versioning(bucket, key))
    }

    /// Refuses a key whose request would reach another key.
    pub fn exact<'a>(&self, key: &'a str) -> Result<&'a str> {
        if self.dialect.is_aliased(key) {
            return Err(rejected("the store would refuse this key or take it for another"));
        }
        Ok(key)
    }

    /// The `versionId` that names an entry. An empty one would name the current entry, and turn a removal into a marker.
    pub fn version_id<'a>(&self, bucket: &Bucket, id: &'a str) -> Result<Option<&'a str>> {
        if id.is_empty() {
            return Err(rejected("a version id cannot be empty"));
        }
        if !self.dialect.has_versions && id != NULL_ID {
            return Err(rejected("the store has no versions, and would take this id for the key's one object"));
        }
        let plain = !self.dialect.always_takes_null_id && bucket.versioning == Versioning::Unversioned;
        Ok((!plain || id != NULL_ID).then_some(id))
    }

    /// A request about the entry with this id, or about the key. A read is answered from what the store itself holds.
    pub fn request<'a>(
        &self,
        operation: &'static str,
        method: Method,
        bucket: &'a Bucket,
        key: &'a str,
        id: Option<&str>,
    ) -> Result<Request<'a>> {
        let local_read = self.dialect.local_read.filter(|_| method.is_safe());
        let mut request = Request::new(operation, method, Resource::Object(&bucket.name, self.exact(key)?));
        request.spaces = self.dialect.spaces;
        if let Some((name, value)) = local_read {
            request = request.header(name, value);
        }
        Ok(request.query("versionId", id.map(|id| self.version_id(bucket, id)).transpose()?.flatten()))
    }
}
