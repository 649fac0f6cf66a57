//! StoragePool: one S3 endpoint, how to reach it, and how hard it may be worked.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::probe::{Answers, Probe, Scratch};
use super::{ByteCount, Flavor, LocalRef, Span};

pub const ACCESS_KEY_ID_KEY: &str = "AWS_ACCESS_KEY_ID";
pub const SECRET_ACCESS_KEY_KEY: &str = "AWS_SECRET_ACCESS_KEY";
/// Every bucket whose name starts so holds routes, and is none of the user's.
pub const ROUTE_BUCKET: &str = "sluice-routes";

/// How to reach the endpoint, and how hard and when to work it.
#[derive(CustomResource, KubeSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "sluice.dev",
    version = "v1alpha1",
    kind = "StoragePool",
    doc = "One S3 endpoint. Whoever can create one can aim the namespace's Secrets at an endpoint, so give that right to admins alone.",
    namespaced,
    status = "PoolStatus",
    derive = "PartialEq",
    category = "sluice",
    shortname = "pool",
    shortname = "pools",
    printcolumn(name = "Endpoint", type_ = "string", json_path = ".spec.endpoint"),
    printcolumn(name = "Flavor", type_ = "string", json_path = ".status.flavor"),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(
        name = "Message",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Ready\")].message",
        priority = "1"
    )
)]
#[serde(rename_all = "camelCase")]
// A gateway that looked for its routes in another bucket would send clients to a source that they have left.
#[x_kube(validation = Rule::new(
    "has(self.routeBucket) == has(oldSelf.routeBucket) || (has(self.routeBucket) && self.endpoint.contains('.amazonaws.com'))"
).message("routeBucket cannot be removed, and only on AWS can it be added later"))]
pub struct PoolSpec {
    /// The S3 API's scheme, host and port, such as `https://s3.example.com:9000`, with no path. It cannot be changed.
    #[schemars(length(max = 300), pattern(r"^https?://([A-Za-z0-9._-]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?/?$"))]
    #[x_kube(validation = Rule::new("self == oldSelf").message("endpoint is immutable; create another StoragePool"))]
    pub endpoint: String,
    /// The region that requests are signed for.
    #[serde(default = "default_region")]
    #[schemars(length(min = 1, max = 64), pattern("^[A-Za-z0-9._-]+$"))]
    pub region: String,
    /// Where the bucket's name goes: in the path (Path) or in the host name (VirtualHost).
    #[serde(default)]
    pub addressing: Addressing,
    /// MinIO, SeaweedFS, Ceph, Garage, AWS or Generic. Left out, it is found from how the store answers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub flavor: Option<Flavor>,
    /// Where Sluice may write to find out what the store does. Left out, in a bucket of its own, which it then deletes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scratch: Option<Scratch>,
    /// The bucket in which gateways and moves keep the clients' routes. Its name starts with `sluice-routes`, and left out
    /// it is just that. On AWS, where all accounts share the names, it must be given. It cannot be changed, and only on AWS can it be added later.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63), pattern("^sluice-routes(-[a-z0-9-]*[a-z0-9])?$"))]
    #[x_kube(validation = Rule::new("self == oldSelf").message("routeBucket is immutable"))]
    pub route_bucket: Option<String>,
    /// Where the access keys come from. A Secret is read again every 15 seconds, so it can be rotated with no restart.
    pub credentials: Credentials,
    /// PEM certificates to trust for this endpoint, in place of the system's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca_bundle: Option<CaBundle>,
    /// Shared by all work on this pool, across replicas. An edit applies at once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limits: Option<Limits>,
    /// Work on this pool runs only inside these. Left out, it runs at any time.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub windows: Vec<Window>,
    /// How many bytes the pool can hold, such as `40Ti`. Only PoolRebalance reads it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub capacity: Option<ByteCount>,
    /// The SeaweedFS filers behind the endpoint. Expiry then follows their change logs, and listings go through them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub change_log: Option<ChangeLogSpec>,
    /// A LifecycleDelete server that carries out expiry's deletes, so that this pool's keys need not be able to.
    /// Left out, the operator deletes with the pool's keys.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub executor: Option<ExecutorSpec>,
    /// Where this pool keeps transitioned data. A drain of the whole pool waits until these are empty.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub tiers: Vec<Tier>,
}

impl StoragePool {
    /// What the operator's probe last found.
    pub fn answers(&self) -> Answers {
        self.status.as_ref().and_then(|status| status.probe.as_ref()).map(|probe| probe.answers).unwrap_or_default()
    }
}

fn default_region() -> String {
    "us-east-1".into()
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Addressing {
    #[default]
    Path,
    VirtualHost,
}

#[derive(KubeSchema, Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[x_kube(validation = Rule::new("has(self.secretRef) != (has(self.podIdentity) && self.podIdentity)")
    .message("set exactly one of secretRef and podIdentity: true"))]
#[serde(rename_all = "camelCase")]
pub struct Credentials {
    /// A Secret in the pool's namespace. Its entry AWS_SESSION_TOKEN is used too, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret_ref: Option<LocalRef>,
    /// Use the operator's own cloud identity (IRSA or EKS Pod Identity) in place of a Secret.
    /// The chart's allowPodIdentity must be true.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod_identity: Option<bool>,
    /// The Secret's entry that holds the access key id.
    #[serde(default = "default_access_key_id_key")]
    #[schemars(length(min = 1, max = 253))]
    pub access_key_id_key: String,
    /// The Secret's entry that holds the secret access key.
    #[serde(default = "default_secret_access_key_key")]
    #[schemars(length(min = 1, max = 253))]
    pub secret_access_key_key: String,
}

fn default_access_key_id_key() -> String {
    ACCESS_KEY_ID_KEY.into()
}

fn default_secret_access_key_key() -> String {
    SECRET_ACCESS_KEY_KEY.into()
}

#[derive(KubeSchema, Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[x_kube(validation = Rule::new("has(self.configMapRef) != has(self.secretRef)")
    .message("set exactly one of configMapRef and secretRef"))]
#[serde(rename_all = "camelCase")]
pub struct CaBundle {
    /// A ConfigMap in the pool's namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub config_map_ref: Option<LocalRef>,
    /// A Secret in the pool's namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret_ref: Option<LocalRef>,
    /// The entry that holds the certificates.
    #[serde(default = "default_ca_key")]
    #[schemars(length(min = 1, max = 253))]
    pub key: String,
}

fn default_ca_key() -> String {
    "ca.crt".into()
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Limits {
    /// The most requests in flight. Left out, each replica finds its own level, from 32 to 256.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 4096))]
    pub concurrency: Option<i32>,
    /// The most requests in a second. Left out, there is no limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 10_000_000))]
    pub requests_per_second: Option<i32>,
    /// The most object bytes read and written in a second, such as `200Mi`. Left out, there is no limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes_per_second: Option<ByteCount>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ChangeLogSpec {
    /// Every filer that takes writes, as `host:port` with its gRPC port. Each keeps a log of its own.
    #[schemars(length(min = 1, max = 16), extend("x-kubernetes-list-type" = "set"))]
    #[schemars(inner(length(max = 300), pattern(r"^([A-Za-z0-9._-]+|\[[0-9A-Fa-f:.]+\]):[0-9]{1,5}$")))]
    pub filers: Vec<String>,
    /// How far back the filers keep their log, such as `90d`. Left out, for ever.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retention: Option<Span>,
    /// Turns on TLS. A Secret in the pool's namespace with the ca.crt that signs the filers and,
    /// if they ask for a client certificate, tls.crt and tls.key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tls_secret_ref: Option<LocalRef>,
}

#[derive(KubeSchema, Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[x_kube(validation = Rule::new("self.address.startsWith('https:') == has(self.tlsSecretRef)")
    .message("an https address needs tlsSecretRef, and an http address takes none"))]
#[serde(rename_all = "camelCase")]
pub struct ExecutorSpec {
    /// The server's scheme, host and port, such as `https://sluice-executor-old.sluice-system:9443`.
    #[schemars(length(max = 300), pattern(r"^https?://([A-Za-z0-9._-]+|\[[0-9A-Fa-f:.]+\]):[0-9]{1,5}$"))]
    pub address: String,
    /// A Secret in the pool's namespace with the operator's tls.crt and tls.key, and the ca.crt that signs the server.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tls_secret_ref: Option<LocalRef>,
}

/// A weekly span of local time.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Window {
    /// The days on which the window opens. Left out, every day.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 7))]
    pub days: Vec<Day>,
    /// When it opens, as a quoted `HH:MM`.
    #[schemars(length(max = 5), pattern("^([01][0-9]|2[0-3]):[0-5][0-9]$"))]
    pub start: String,
    /// When it closes, as a quoted `HH:MM`. A time at or before `start` is on the next day.
    #[schemars(length(max = 5), pattern("^(([01][0-9]|2[0-3]):[0-5][0-9]|24:00)$"))]
    pub end: String,
    /// An IANA time zone, such as `Europe/Berlin`.
    #[serde(default = "default_time_zone")]
    #[schemars(length(min = 1, max = 64))]
    pub time_zone: String,
}

fn default_time_zone() -> String {
    "UTC".into()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Day {
    Mon,
    Tue,
    Wed,
    Thu,
    Fri,
    Sat,
    Sun,
}

/// A place on another pool that holds this pool's transitioned data.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Tier {
    /// The pool that holds the tier. Sluice only lists it.
    pub pool_ref: LocalRef,
    /// The tier's bucket.
    #[schemars(length(min = 1, max = 255))]
    pub bucket: String,
    /// The tier's prefix in that bucket.
    #[serde(default)]
    #[schemars(length(max = 1024))]
    pub prefix: String,
}

/// What the operator last saw of the endpoint.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("default" = {"observedGeneration": -1}))]
#[serde(rename_all = "camelCase")]
pub struct PoolStatus {
    /// The generation that this status describes.
    #[serde(default = "super::never_observed")]
    pub observed_generation: i64,
    /// Ready says whether the endpoint answers as S3 and takes the keys. Reconciling and Stalled are there only while true.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// The flavor in use: the spec's, or the one that was detected.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub flavor: Option<Flavor>,
    /// What the store did when it was last tried.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub probe: Option<Probe>,
}
