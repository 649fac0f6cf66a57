//! The executor behind gRPC: `LifecycleDelete`'s client and server, and the wire format between them.

mod client;
mod seaweedfs;
mod server;
#[cfg(test)]
pub mod stand_in;
mod wire;

use crate::store::root_cause;
use tonic::transport::{Certificate, Identity};

pub use self::client::Remote;
pub use self::server::{Authority, Grant, serve};
pub use self::wire::PolicyRef;

#[allow(clippy::all, reason = "generated")]
mod pb {
    tonic::include_proto!("s3_lifecycle_pb");

    pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("s3_lifecycle");
}

/// The largest message that either side reads.
const MAX_MESSAGE_BYTES: usize = 64 * 1024;

/// One side's PEM files for mutual TLS, as a `kubernetes.io/tls` Secret with a CA holds them.
#[derive(Clone, PartialEq, Eq)]
pub struct Tls {
    pub certificate: Vec<u8>,
    pub key: Vec<u8>,
    /// What the other side's certificate must be signed by.
    pub ca: Vec<u8>,
}

impl Tls {
    fn parts(&self) -> (Identity, Certificate) {
        (Identity::from_pem(&self.certificate, &self.key), Certificate::from_pem(&self.ca))
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct TransportError(String);

impl From<tonic::transport::Error> for TransportError {
    fn from(error: tonic::transport::Error) -> Self {
        Self(root_cause(&error))
    }
}
