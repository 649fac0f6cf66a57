//! Takes the bucket of routes out of an answer to ListBuckets, since a client that goes through them all would be refused it.

use std::sync::LazyLock;

use http::{Response, header};
use http_body_util::{BodyExt, Limited};
use regex_lite::Regex;

use crate::api::pool::ROUTE_BUCKET;
use crate::gateway::answer::{Answer, Fault, whole};
use crate::gateway::connections::{Reply, relayed};

/// Room for 100,000 buckets.
const MAX_BYTES: usize = 16 << 20;

static BUCKET: LazyLock<Regex> = LazyLock::new(|| Regex::new("(?s)<Bucket>.*?</Bucket>").expect("it is valid"));

pub async fn without_route_buckets(answer: Response<Reply>) -> Result<Answer, Fault> {
    if !answer.status().is_success() || answer.headers().contains_key(header::CONTENT_ENCODING) {
        return Ok(relayed(answer));
    }
    let (mut head, body) = answer.into_parts();
    let body = Limited::new(body, MAX_BYTES).collect().await.map_err(|_| Fault::StoreUnreachable)?.to_bytes();
    head.headers.remove(header::CONTENT_LENGTH);
    head.headers.remove(header::TRANSFER_ENCODING);
    let Ok(text) = str::from_utf8(&body) else { return Ok(Response::from_parts(head, whole(body))) };
    let name = format!("<Name>{ROUTE_BUCKET}");
    let kept = |bucket: &regex_lite::Captures<'_>| {
        if bucket[0].contains(&name) { String::new() } else { bucket[0].to_owned() }
    };
    Ok(Response::from_parts(head, whole(BUCKET.replace_all(text, kept).into_owned())))
}
