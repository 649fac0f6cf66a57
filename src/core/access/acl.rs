//! The grants of a bucket's or an object's ACL, and which of them mean the same on another store.

use serde::{Deserialize, Serialize};

use crate::api::Flavor;

pub const EVERYONE: &str = "http://acs.amazonaws.com/groups/global/AllUsers";
const SIGNED_IN: &str = "http://acs.amazonaws.com/groups/global/AuthenticatedUsers";

/// The grants to anyone but the owner, in order.
pub type Acl = Vec<Grant>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Grant {
    pub grantee: Grantee,
    /// Such as `READ` or `FULL_CONTROL`.
    pub permission: String,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Grantee {
    /// By its URI.
    Group(String),
    /// By its canonical id.
    User(String),
}

impl Grant {
    pub fn is_public(&self) -> bool {
        matches!(&self.grantee, Grantee::Group(uri) if [EVERYONE, SIGNED_IN].contains(&uri.as_str()))
    }
}

/// What decides which grants go from one bucket to another.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub from: Flavor,
    pub to: Flavor,
    /// A public access block makes the source's public grants void, or the target refuse them.
    pub blocks_public: bool,
}

impl Terms {
    /// SeaweedFS stores an object's ACL and does not enforce it, so its grants would be new anywhere else.
    pub fn carry_for_objects(self) -> bool {
        let has_them = |store| !matches!(store, Flavor::MinIO | Flavor::Garage);
        has_them(self.from) && has_them(self.to) && (self.from != Flavor::SeaweedFS || self.to == Flavor::SeaweedFS)
    }

    /// On SeaweedFS a bucket's READ opens its objects, and elsewhere only its listing.
    pub fn carry_for_buckets(self) -> bool {
        self.carry_for_objects() && self.to != Flavor::SeaweedFS
    }

    /// Only AWS's user ids name the same people on another endpoint, and its signed-in users are the whole world.
    pub fn carried(self, acl: &[Grant]) -> Acl {
        let is_carried = |grant: &&Grant| match &grant.grantee {
            _ if grant.is_public() && self.blocks_public => false,
            Grantee::Group(uri) if uri == EVERYONE => true,
            Grantee::Group(_) => self.from == self.to && self.from != Flavor::Generic,
            Grantee::User(_) => (self.from, self.to) == (Flavor::Aws, Flavor::Aws),
        };
        acl.iter().filter(is_carried).cloned().collect()
    }
}
