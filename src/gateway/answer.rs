//! The answers that the gateway gives itself, each as an S3 error.

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};

use super::switchboard::Refusal;

pub type Body = UnsyncBoxBody<Bytes, Fault>;
pub type Answer = Response<Body>;

pub fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, thiserror::Error)]
#[error("{self:?}")]
pub enum Fault {
    NoRoute,
    Undecided,
    Switched,
    Fenced,
    OtherSide,
    StoreUnreachable,
    Busy,
    Malformed,
    IncompleteBody,
    TooLarge,
    Reserved,
    UnknownDomain,
    PolicyTestsConnection,
    PolicyUnreadable,
    ListingLost,
    UploadLost,
    MoveUnreachable,
    PreconditionFailed,
}

impl From<Refusal> for Fault {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::NoRoute => Self::NoRoute,
            Refusal::Undecided => Self::Undecided,
            Refusal::Switched => Self::Switched,
            Refusal::Fenced => Self::Fenced,
            Refusal::OtherSide => Self::OtherSide,
        }
    }
}

impl Fault {
    /// The status, the code and the message. Every SDK retries a 503.
    fn words(self) -> (u16, &'static str, &'static str) {
        let busy = |message| (503, "ServiceUnavailable", message);
        match self {
            Self::NoRoute => busy("The gateway cannot find out which pool has this bucket."),
            Self::Undecided => busy("This bucket is being switched to another pool. Send the request again."),
            Self::Switched => {
                busy("This bucket was switched to another pool while the request was being sent. Send it again.")
            }
            Self::StoreUnreachable => busy("The gateway got no answer from the pool."),
            Self::Busy => (503, "SlowDown", "The gateway is holding too many requests."),
            Self::PolicyUnreadable => {
                busy("The gateway cannot read this bucket's policy, to see whether it may serve it.")
            }
            Self::MoveUnreachable => {
                busy("This upload began before the bucket was switched, and its move is not running.")
            }
            Self::Fenced => (
                403,
                "AccessDenied",
                "This bucket has moved to another pool. Ask its administrator for the new address.",
            ),
            Self::Reserved => {
                (403, "AccessDenied", "This bucket is Sluice's own, and is not served through the gateway.")
            }
            Self::PolicyTestsConnection => (
                403,
                "AccessDenied",
                "This bucket's policy tests the client's address or encryption, which the pool cannot see through the gateway.",
            ),
            Self::OtherSide => (
                400,
                "InvalidRequest",
                "The source of this copy is on another pool than its destination. Download and upload it.",
            ),
            Self::Malformed => {
                (400, "InvalidRequest", "The request has a method, host or path that the gateway does not pass on.")
            }
            Self::IncompleteBody => (400, "RequestTimeout", "The request's body ended early, or took too long."),
            Self::TooLarge => (400, "MaxMessageLengthExceeded", "The request's document is larger than 4 MiB."),
            Self::UnknownDomain => (
                400,
                "InvalidRequest",
                "The gateway cannot tell whether this host name includes a bucket's. Give it --domain.",
            ),
            Self::ListingLost => (
                400,
                "InvalidArgument",
                "This listing began before the bucket was switched to another pool. Begin it again.",
            ),
            Self::UploadLost => (
                404,
                "NoSuchUpload",
                "This upload began before the bucket was switched to another pool, and cannot be completed.",
            ),
            Self::PreconditionFailed => {
                (412, "PreconditionFailed", "At least one of the preconditions that you gave did not hold.")
            }
        }
    }

    pub fn document(self) -> String {
        let (_, code, message) = self.words();
        format!("<Error><Code>{code}</Code><Message>{message}</Message></Error>")
    }

    pub fn answer(self) -> Answer {
        let mut answer =
            Response::new(whole(format!("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n{}", self.document())));
        *answer.status_mut() = StatusCode::from_u16(self.words().0).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        answer.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/xml"));
        answer.headers_mut().insert("x-sluice-refusal", HeaderValue::from_static(self.into()));
        if answer.status() == StatusCode::SERVICE_UNAVAILABLE {
            answer.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        }
        answer
    }
}
