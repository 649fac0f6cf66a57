//! What Plan says of a move: its counts, and its findings.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::is_zero;

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema, clap::ValueEnum,
)]
pub enum Stage {
    #[default]
    #[value(help = "Count, and find what cannot be kept; before any Copy, it only reads")]
    Plan,
    #[value(help = "Copy, while clients use the source")]
    Copy,
    #[value(help = "Make the target equal, and give it to the clients; stop the writers first, or give --listen")]
    Cutover,
    #[value(help = "Verify each copy, and remove it from the source")]
    Drain,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::VariantArray)]
pub enum BucketSetting {
    Tags,
    Cors,
    Policy,
    Website,
    Quota,
    Acl,
    Versioning,
    Lifecycle,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct AcceptedFinding {
    /// The finding's name.
    pub name: FindingName,
    /// The source bucket that it concerns, or "*" for all.
    #[schemars(length(min = 1, max = 255))]
    pub bucket: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub enum FindingName {
    ObjectLockNotSupported,
    NativeLifecycle,
    SourceReplicates,
    UnconditionalDelete,
    NoBucketTags,
    EncryptionNotSupported,
    VersionIdsChange,
    NoTargetPolicy,
    EnablesVersioning,
    UnlistableKeys,
    UnfinishedUploads,
    BucketConfigNotCopied,
    BucketProtectionNotCopied,
    LateBucket,
    ReplicaNotSpared,
    UnlistableOnTarget,
    KeysRewritten,
    KeysNotSupported,
    CustomerKeyEncryption,
    DoubtfulKeys,
    ArchivedVersions,
    FolderMetadata,
    EmptyMetadata,
    ReservedMetadata,
    MetadataTooLarge,
    TagsNotSupported,
    RedirectNotSupported,
    ChecksumsNotCopied,
    StorageClassNotCopied,
    ObjectAclsNotCopied,
    AnonymousWrites,
    ContentTypeReset,
    TargetDiffers,
    TargetOnlyKeys,
    HistoryNotSupported,
    MetadataRenamed,
    KmsKeyNotCopied,
    MfaDelete,
    UnreadableMetadata,
    BucketRenamed,
    RegionDiffers,
    NoWayBack,
    PolicyTestsConnection,
    DirectWriters,
    UnreportedDeletes,
    VersionIdsInUse,
    UnknownAccessKeys,
    VirtualHostsNotServed,
    CopiesBetweenBuckets,
    SettingsChanged,
    QuarantinedKeys,
    TargetIsPublic,
    LifecycleNotCopied,
    IdentitiesNotCopied,
    RightsNotCopied,
    AdminRightsNotCopied,
    RightsOnOtherBuckets,
}

impl FindingName {
    /// Whether it is about some keys only. Its stage then begins, and cannot finish while the walk meets such a key.
    pub fn is_of_keys(self) -> bool {
        use FindingName::*;
        matches!(
            self,
            EncryptionNotSupported
                | UnlistableOnTarget
                | FolderMetadata
                | EmptyMetadata
                | ReservedMetadata
                | MetadataTooLarge
                | TagsNotSupported
                | RedirectNotSupported
                | MetadataRenamed
                | UnreadableMetadata
                | KeysNotSupported
                | CustomerKeyEncryption
                | DoubtfulKeys
                | ArchivedVersions
        )
    }

    /// Whether it says how the target's settings or rights differ from the source's, which outlasts the move.
    pub fn is_of_settings(self) -> bool {
        use FindingName::*;
        matches!(
            self,
            BucketConfigNotCopied
                | BucketProtectionNotCopied
                | AnonymousWrites
                | TargetIsPublic
                | LifecycleNotCopied
                | IdentitiesNotCopied
                | RightsNotCopied
                | AdminRightsNotCopied
                | RightsOnOtherBuckets
        )
    }

    /// Whether it comes from watching the clients, and stops a switch in either direction.
    pub fn is_of_clients(self) -> bool {
        use FindingName::*;
        matches!(
            self,
            DirectWriters
                | UnreportedDeletes
                | VersionIdsInUse
                | UnknownAccessKeys
                | VirtualHostsNotServed
                | CopiesBetweenBuckets
                | SettingsChanged
                | QuarantinedKeys
        )
    }

    /// False where nothing could come of it: no copy of the keys can be made, or no client's request would be taken.
    pub fn can_be_accepted(self) -> bool {
        use FindingName::*;
        !matches!(self, KeysNotSupported | CustomerKeyEncryption | DoubtfulKeys | ArchivedVersions | BucketRenamed)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    /// The name to give in spec.acceptFindings.
    pub name: FindingName,
    /// The source bucket.
    pub bucket: String,
    /// What cannot be kept.
    pub message: String,
    /// The stage that it stops until it is fixed or accepted. Absent, it only informs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stops: Option<Stage>,
}

impl Finding {
    /// Whether it keeps this stage from beginning at all.
    pub fn bars(&self, stage: Stage) -> bool {
        self.stops == Some(stage) && !self.name.is_of_keys()
    }
}

/// Counts are of versions; markers are moved and not counted.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PlanCounts {
    /// Versions that would be copied.
    pub copy_versions: i64,
    /// Their size.
    pub copy_bytes: i64,
    /// Versions that a rule would delete first.
    pub expire_versions: i64,
    /// Their size.
    pub expire_bytes: i64,
    /// Versions that would be copied and also stay on the source, because of a lock.
    pub retain_versions: i64,
    /// Keys that the source store keeps unversioned whatever the bucket's setting, apart from empty folder markers.
    pub unversioned_keys: i64,
    /// Unfinished uploads on the source.
    pub uploads: i64,
    /// How many versions each finding is about.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub affected: Vec<Affected>,
    /// Versions to copy whose metadata, tags and encryption Plan did not see.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub unread_versions: i64,
    /// Versions that were asked for their checksums and ACLs.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub sampled_versions: i64,
}

impl PlanCounts {
    /// The count for this finding, which begins at zero.
    pub fn affected_by(&mut self, name: FindingName) -> &mut Affected {
        let at = self.affected.binary_search_by_key(&name, |affected| affected.name).unwrap_or_else(|at| {
            self.affected.insert(at, Affected { name, versions: 0, bytes: 0, examples: Vec::new() });
            at
        });
        &mut self.affected[at]
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Affected {
    /// The finding.
    pub name: FindingName,
    /// The versions that Plan saw it on.
    pub versions: i64,
    /// Their size.
    pub bytes: i64,
    /// The first few of their keys. A long one is cut short.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub examples: Vec<String>,
}
