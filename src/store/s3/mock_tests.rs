//! The S3 store against a scripted server on loopback, for answers that no healthy store gives.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use super::real::connection;
use super::{Connection, S3};
use crate::api::Flavor;
use crate::api::probe::{self, Answers};
use crate::cancel::Cancellation;
use crate::core::history::{Doubt, Entry, Retention, RetentionMode, Tags, Upload, Versioning};
use crate::store::conformance::{kind, plain, whole};
use crate::store::*;

const SECRET: &str = "hunter2-secret";
const BUCKETS: &str = "<ListAllMyBucketsResult><Buckets/></ListAllMyBucketsResult>";

#[derive(Clone)]
enum Answer {
    Raw(String),
    Endless,
    HangUp,
    Silence,
    /// A store whose clock is so many seconds ahead, and which takes signatures up to so many seconds old.
    Window(i64, i64),
}

fn reply(status: u16, headers: &str, body: &str) -> Answer {
    Answer::Raw(format!(
        "HTTP/1.1 {status} X\r\nx-amz-request-id: 1\r\n{headers}content-length: {}\r\nconnection: close\r\n\r\n{body}",
        body.len()
    ))
}

fn error(status: u16, code: &str) -> Answer {
    reply(status, "", &format!("<Error><Code>{code}</Code><Message>{SECRET}</Message></Error>"))
}

fn date(time: Timestamp) -> String {
    format!("date: {}\r\n", time.strftime("%a, %d %b %Y %H:%M:%S GMT"))
}

fn signed_at(head: &str) -> Timestamp {
    let text = head.lines().find_map(|line| line.strip_prefix("x-amz-date: ")).unwrap();
    text.parse().unwrap()
}

fn listing(truncated: bool, rows: &[(&str, &str, bool)]) -> Answer {
    let row = |(key, id, latest): &(&str, &str, bool)| {
        let facts = "<LastModified>2026-01-01T00:00:00.000Z</LastModified><Size>1</Size>";
        format!("<Version><Key>{key}</Key><VersionId>{id}</VersionId><IsLatest>{latest}</IsLatest>{facts}</Version>")
    };
    let rows: String = rows.iter().map(row).collect();
    reply(200, "", &format!("<ListVersionsResult><IsTruncated>{truncated}</IsTruncated>{rows}</ListVersionsResult>"))
}

/// Gives its answers in turn, the last one again and again, and keeps each request, with the start of its body.
struct Mock {
    endpoint: String,
    heads: Arc<Mutex<Vec<String>>>,
    _server: JoinSet<()>,
}

async fn serve(socket: TcpStream, answers: Arc<[Answer]>, heads: Arc<Mutex<Vec<String>>>) -> std::io::Result<()> {
    let (mut socket, mut head) = (BufReader::new(socket), String::new());
    while socket.read_line(&mut head).await? > 2 {}
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    socket.read_exact(&mut body).await?;
    heads.lock().push(head.clone() + &String::from_utf8_lossy(&body[..body.len().min(1024)]));
    let turn = heads.lock().len().min(answers.len()) - 1;
    match &answers[turn] {
        Answer::Raw(text) => socket.write_all(text.as_bytes()).await,
        Answer::Window(ahead, seconds) => {
            let now = Timestamp::now() + SignedDuration::from_secs(*ahead);
            let headers = format!("etag: e\r\n{}", date(now));
            let answer = match now.as_second() - signed_at(&head).as_second() <= *seconds {
                true => reply(200, &headers, BUCKETS),
                false => reply(403, &headers, "<Error><Code>RequestTimeTooSkewed</Code></Error>"),
            };
            let Answer::Raw(text) = answer else { unreachable!() };
            socket.write_all(text.as_bytes()).await
        }
        Answer::HangUp => Ok(()),
        Answer::Silence => std::future::pending().await,
        Answer::Endless => {
            socket.write_all(b"HTTP/1.1 200 OK\r\n\r\n<ListVersionsResult>").await?;
            tokio::io::copy(&mut tokio::io::repeat(b' ').take(1 << 30), &mut socket).await.map(drop)
        }
    }
}

impl Mock {
    async fn start(answers: Vec<Answer>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (endpoint, heads) =
            (format!("http://{}", listener.local_addr().unwrap()), Arc::<Mutex<Vec<String>>>::default());
        let (mut server, seen, answers) = (JoinSet::new(), heads.clone(), Arc::<[Answer]>::from(answers));
        server.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((socket, _)) = listener.accept().await {
                connections.spawn(serve(socket, answers.clone(), seen.clone()));
            }
        });
        Self { endpoint, heads, _server: server }
    }

    async fn connect(&self, flavor: Option<Flavor>) -> Result<S3> {
        S3::connect(Connection { flavor, ..connection(&self.endpoint, "key", SECRET) }, Limiter::new(Limits::default()))
            .await
    }

    async fn store(flavor: Flavor, answers: &[Answer]) -> (Self, S3) {
        let mock = Self::start([&[reply(200, "", BUCKETS)], answers].concat()).await;
        let probed = Answers { conditional_delete: probe::Answer::Supported, ..Answers::default() };
        let store = mock.connect(Some(flavor)).await.unwrap().knowing(&probed);
        (mock, store)
    }

    /// The requests after the probe.
    fn requests(&self) -> Vec<String> {
        self.heads.lock()[1..].to_vec()
    }
}

fn bucket() -> Bucket {
    Bucket { name: "bucket".to_owned(), versioning: Versioning::Enabled, ..Bucket::default() }
}

fn removal(key: &str) -> Removal {
    Removal { key: key.to_owned(), id: "id".to_owned(), etag: String::new() }
}

#[tokio::test]
async fn the_probe_tells_each_kind_of_bad_endpoint_apart_and_shows_no_body() {
    for (answer, expected) in [
        (error(403, "AccessDenied"), None),
        (error(403, "InvalidAccessKeyId"), Some(ErrorKind::InvalidCredentials)),
        (error(403, "SignatureDoesNotMatch"), Some(ErrorKind::InvalidCredentials)),
        (error(503, "SlowDown"), Some(ErrorKind::Unavailable)),
        (error(400, &format!("{SECRET} \u{1b}[0m")), Some(ErrorKind::Rejected)),
        (reply(200, "", &format!("<html>{SECRET}</html>")), Some(ErrorKind::BadResponse)),
        (reply(403, "", SECRET), Some(ErrorKind::BadResponse)),
        (reply(404, "", ""), Some(ErrorKind::BadResponse)),
        (Answer::Raw(format!("SSH-2.0-{SECRET}\r\n")), Some(ErrorKind::Unreachable)),
        (Answer::Endless, Some(ErrorKind::BadResponse)),
        (Answer::HangUp, Some(ErrorKind::Unreachable)),
    ] {
        let error = Mock::start(vec![answer]).await.connect(None).await.err();
        assert_eq!(error.as_ref().map(|error| error.kind), expected, "{error:?}");
        assert!(!format!("{error:?}").contains(SECRET));
    }
}

#[tokio::test]
async fn the_server_header_gives_the_flavor() {
    for (server, flavor) in [
        ("MinIO", Flavor::MinIO),
        ("SeaweedFS 30GB 4.18", Flavor::SeaweedFS),
        ("AmazonS3", Flavor::Aws),
        ("nginx", Flavor::Generic),
    ] {
        let mock = Mock::start(vec![reply(200, &format!("server: {server}\r\n"), BUCKETS)]).await;
        assert_eq!(mock.connect(None).await.unwrap().capabilities().flavor, flavor);
    }
}

#[tokio::test]
async fn minio_is_known_by_its_errors_when_buckets_cannot_be_listed() {
    let mock =
        Mock::start(vec![error(403, "AccessDenied"), reply(403, "x-minio-error-code: AccessDenied\r\n", "")]).await;
    assert_eq!(mock.connect(None).await.unwrap().capabilities().flavor, Flavor::MinIO);
    let mock = Mock::start(vec![error(403, "AccessDenied"), reply(502, "", "")]).await;
    assert_eq!(kind(mock.connect(None).await), Some(ErrorKind::Unavailable));
}

#[tokio::test]
async fn a_404_means_absence_only_with_the_code_for_what_was_asked() {
    for (code, expected) in
        [("kms:KeyNotFound", ErrorKind::EncryptionUnavailable), ("NoSuchRoute", ErrorKind::Rejected)]
    {
        let (_mock, store) = Mock::store(Flavor::Aws, &[error(404, code)]).await;
        let (bucket, version) = (bucket(), Entry { id: "id".to_owned(), ..Entry::default() });
        let upload = Upload { key: "k".to_owned(), id: "id".to_owned(), initiated: None };
        let kinds = [
            kind(store.put(&bucket, &plain("k"), whole("body")).await),
            kind(store.put_marker(&bucket, "k", None).await),
            kind(store.read(&bucket, "k", &version, None).await),
            kind(store.remove(&bucket, &[removal("k")], Replica::Follows).await.remove(0)),
            kind(store.abort_upload(&bucket, &upload).await),
            kind(store.bucket_config("bucket", BucketConfig::Lifecycle).await),
        ];
        assert_eq!(kinds, [Some(expected); 6]);
    }
    let (_mock, store) = Mock::store(Flavor::Aws, &[error(404, "NoSuchKey")]).await;
    assert_eq!(kind(store.put(&bucket(), &plain("k"), whole("body")).await), Some(ErrorKind::Rejected));
    assert_eq!(kind(store.bucket_config("bucket", BucketConfig::Policy).await), Some(ErrorKind::Rejected));
    assert_eq!(store.remove(&bucket(), &[removal("k")], Replica::Follows).await, [Ok(())]);
}

#[tokio::test]
async fn a_write_is_signed_to_outlast_its_lifetime_by_nothing_in_any_window() {
    for (window, refusals) in [(900, 0), (300, 1)] {
        let mock = Mock::start(vec![Answer::Window(30, window)]).await;
        let store = mock.connect(Some(Flavor::Aws)).await.unwrap();
        for _ in 0..refusals {
            let error = store.put(&bucket(), &plain("k"), whole("body")).await.unwrap_err();
            assert!(error.is_transient() && !error.outcome_unknown);
        }
        for size in [4, 3 << 20] {
            store.put(&bucket(), &plain("k"), whole(vec![0; size])).await.unwrap();
            let left =
                signed_at(mock.requests().last().unwrap()).as_second() + window - (Timestamp::now().as_second() + 30);
            let lifetime = store.write_lifetime(size as u64).as_secs() as i64;
            assert_eq!(lifetime, if size == 4 { 15 } else { 18 });
            assert!((lifetime - 10..=lifetime).contains(&left), "{left}");
        }
        assert!(mock.requests().len() <= 2 + refusals * 12);
    }
}

#[tokio::test]
async fn a_write_asks_for_the_time_when_what_is_known_of_it_is_old() {
    let mock = Mock::start(vec![Answer::Window(0, 900), Answer::Window(-300, 900)]).await;
    let store = mock.connect(Some(Flavor::Aws)).await.unwrap();
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(61)).await;
    tokio::time::resume();
    store.put(&bucket(), &plain("k"), whole("body")).await.unwrap();
    assert!(signed_at(&mock.requests()[1]) < Timestamp::now() - Duration::from_secs(300 + 880));
}

#[tokio::test]
async fn an_unusable_url_or_bundle_is_refused_before_anything_is_sent() {
    let mock = Mock::start(vec![reply(200, "", BUCKETS)]).await;
    let with = |scheme: &str| connection(&mock.endpoint.replace("http://", scheme), "key", SECRET);
    let bundle = |text: &str| Connection { ca_bundle: Some(text.into()), ..with("https://") };
    let not_a_certificate = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
    for connection in [with(""), with("ftp://"), with("http://user:pass@"), bundle("text"), bundle(not_a_certificate)] {
        assert!(!format!("{connection:?}").contains(SECRET));
        assert_eq!(kind(S3::connect(connection, Limiter::new(Limits::default())).await), Some(ErrorKind::Rejected));
    }
    assert!(mock.heads.lock().is_empty());
}

#[tokio::test]
async fn a_redirect_is_not_followed() {
    let elsewhere = Mock::start(vec![reply(200, "", BUCKETS)]).await;
    let (_mock, store) =
        Mock::store(Flavor::Aws, &[reply(307, &format!("location: {}/\r\n", elsewhere.endpoint), "")]).await;
    let error = store.put(&bucket(), &plain("k"), whole("body")).await.unwrap_err();
    assert_eq!((error.kind, error.outcome_unknown), (ErrorKind::BadResponse, false));
    assert!(elsewhere.heads.lock().is_empty());
}

#[tokio::test]
async fn a_write_is_tried_once_and_its_outcome_is_unknown_only_without_a_definite_answer() {
    for (answer, expected, unknown) in [
        (error(403, "AccessDenied"), ErrorKind::AccessDenied, false),
        (error(503, "SlowDown"), ErrorKind::Unavailable, false),
        (error(501, "NotImplemented"), ErrorKind::NotImplemented, false),
        (error(500, "InternalError"), ErrorKind::Unavailable, true),
        (error(200, "InternalError"), ErrorKind::Unavailable, true),
        (reply(504, "", "<html>"), ErrorKind::Unavailable, true),
        (reply(200, "", "<html>"), ErrorKind::BadResponse, true),
        (Answer::Raw("HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\n<".to_owned()), ErrorKind::Unreachable, true),
        (Answer::HangUp, ErrorKind::Unreachable, true),
    ] {
        let (mock, store) = Mock::store(Flavor::Aws, &[answer]).await;
        let (bucket, upload) = (bucket(), Upload { key: "k".to_owned(), id: "id".to_owned(), initiated: None });
        let mut errors = vec![
            store.put(&bucket, &plain("k"), whole("body")).await.unwrap_err(),
            store.complete_upload(&bucket, &plain("k"), &upload, &[]).await.unwrap_err(),
        ];
        assert_eq!(mock.requests().len(), 2);
        for batch in [&[removal("a")][..], &[removal("a"), removal("b")]].into_iter().filter(|_| unknown) {
            errors.extend(store.remove(&bucket, batch, Replica::Follows).await.into_iter().map(Result::unwrap_err));
        }
        errors.iter().for_each(|error| assert_eq!((error.kind, error.outcome_unknown), (expected, unknown), "{error}"));
        assert!(!store.history(&bucket, "k").await.unwrap_err().outcome_unknown);
    }
}

#[tokio::test]
async fn a_write_that_finds_no_server_has_a_known_outcome() {
    let (mut mock, store) = Mock::store(Flavor::Aws, &[]).await;
    mock._server.shutdown().await;
    let error = store.remove(&bucket(), &[removal("k")], Replica::Follows).await.remove(0).unwrap_err();
    assert_eq!((error.kind, error.outcome_unknown), (ErrorKind::Unreachable, false));
}

#[tokio::test]
async fn a_halt_abandons_a_read_but_a_sent_write_is_awaited_until_its_timeout() {
    let (mock, store) = Mock::store(Flavor::Aws, &[Answer::Silence]).await;
    let (cancel, bucket, write) = (Cancellation::default(), bucket(), plain("k"));
    let store = store.until(cancel.clone());
    let (read, written, ()) =
        tokio::join!(store.history(&bucket, "k"), store.put(&bucket, &write, whole("body")), async {
            while mock.requests().len() < 2 {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
            cancel.cancel();
            tokio::time::pause();
        });
    assert_eq!(kind(read), Some(ErrorKind::Cancelled));
    assert_eq!(written.map_err(|error| (error.kind, error.outcome_unknown)), Err((ErrorKind::Unreachable, true)));
}

#[tokio::test]
async fn a_delete_that_is_halted_while_it_waits_for_the_limiter_is_never_sent() {
    let (mock, store) = Mock::store(Flavor::Aws, &[reply(204, "", "")]).await;
    store.view.client.limiter.set(Limits { concurrency: 1, ..Limits::default() });
    let (slot, cancel, bucket, removals) =
        (store.view.client.limiter.admit().await, Cancellation::default(), bucket(), [removal("k")]);
    let store = store.until(cancel.clone());
    let (mut outcomes, ()) = tokio::join!(store.remove(&bucket, &removals, Replica::Follows), async {
        tokio::task::yield_now().await;
        drop(slot);
        cancel.cancel();
    });
    assert_eq!((kind(outcomes.remove(0)), mock.requests()), (Some(ErrorKind::Cancelled), vec![]));
}

#[tokio::test]
async fn throttling_lowers_the_concurrency() {
    let (_mock, store) = Mock::store(Flavor::Aws, &[error(503, "SlowDown")]).await;
    assert!(store.history(&bucket(), "k").await.unwrap_err().is_transient());
    assert_eq!(store.concurrency(), Limits::default().initial / 2);
}

#[tokio::test]
async fn a_put_carries_no_invented_type_or_checksum_and_keeps_its_key() {
    let (mock, store) = Mock::store(Flavor::Aws, &[reply(200, "etag: \"e\"\r\n", "")]).await;
    let stream = stream::iter([Ok(Bytes::from("body"))]).boxed();
    for body in [whole("body"), whole(""), Body::new(Content::Streamed { size: 4, stream }, None)] {
        store.put(&bucket(), &plain("b/../other//k ?"), body).await.unwrap();
    }
    for head in mock.requests() {
        assert!(head.starts_with("PUT /bucket/b/../other//k%20%3F"), "{head}");
        assert!(head.contains("UNSIGNED-PAYLOAD"), "{head}");
        assert!(!["content-type", "checksum", "chunked"].iter().any(|word| head.contains(word)), "{head}");
    }
}

#[tokio::test]
async fn keys_of_white_space_reach_the_store_as_they_are() {
    let (mock, store) = Mock::store(Flavor::Aws, &[reply(204, "", "")]).await;
    for (key, path) in [("\u{3000}", "%E3%80%80"), (" ", "%20"), (" ~a~", "%20~a~")] {
        assert_eq!(store.remove(&bucket(), &[removal(key)], Replica::Follows).await, [Ok(())]);
        assert!(mock.requests().last().unwrap().starts_with(&format!("DELETE /bucket/{path}?")));
    }
}

#[tokio::test]
async fn a_proxys_404_is_not_taken_for_a_missing_version() {
    let bare = Answer::Raw("HTTP/1.1 404 X\r\ncontent-length: 0\r\nconnection: close\r\n\r\n".to_owned());
    let (_mock, store) = Mock::store(Flavor::Aws, &[bare]).await;
    assert_eq!(kind(store.entry(&bucket(), "k", "id").await), Some(ErrorKind::BadResponse));
    assert_eq!(
        kind(store.remove(&bucket(), &[removal("k")], Replica::Follows).await.remove(0)),
        Some(ErrorKind::BadResponse)
    );
}

#[tokio::test]
async fn a_body_of_the_wrong_length_or_range_is_an_error() {
    let version = Entry { id: "id".to_owned(), size: 4, etag: "e".to_owned(), ..Entry::default() };
    for (body, range) in [("abc", None), ("abcde", None), ("ab", Some(1..3))] {
        let (_mock, store) = Mock::store(Flavor::Aws, &[reply(200, "etag: \"e\"\r\n", body)]).await;
        let bytes = async { store.read(&bucket(), "k", &version, range).await?.try_collect::<Vec<_>>().await };
        assert!(bytes.await.unwrap_err().is_transient());
    }
}

#[tokio::test]
async fn a_listing_that_does_not_move_on_or_is_out_of_order_is_an_error() {
    let range = KeyRange { after: Some("a".to_owned()), ..KeyRange::default() };
    for flavor in [Flavor::MinIO, Flavor::SeaweedFS, Flavor::Aws] {
        for answer in [
            listing(true, &[]),
            listing(true, &[("a", "1", true)]),
            listing(true, &[("b", "1", true)]),
            listing(false, &[("c", "1", true), ("b", "1", true)]),
            Answer::Endless,
        ] {
            let (mock, store) = Mock::store(flavor, &[answer]).await;
            assert_eq!(kind(store.list(&bucket(), &range).await), Some(ErrorKind::BadResponse));
            assert!(mock.requests().len() < 20);
        }
    }
}

#[tokio::test]
async fn a_key_that_restarts_between_pages_is_listed_once_and_without_its_deleted_entry() {
    let first = listing(true, &[("k", "4", true), ("k", "3", false)]);
    let again = listing(true, &[("k", "4", true), ("k", "2", false)]);
    let (_mock, store) = Mock::store(Flavor::MinIO, &[first, again, listing(false, &[("k", "1", false)])]).await;
    let history = store.history(&bucket(), "k").await.unwrap();
    assert_eq!(history.entries.iter().map(|entry| &entry.id).collect::<Vec<_>>(), ["1", "2", "4"]);
}

#[tokio::test]
async fn a_history_with_no_current_entry_or_two_is_doubtful() {
    for rows in [[("k", "2", false), ("k", "1", false)], [("k", "2", true), ("k", "1", true)]] {
        let (mock, store) = Mock::store(Flavor::Generic, &[listing(false, &rows)]).await;
        assert!(matches!(store.history(&bucket(), "k").await.unwrap().doubt, Some(Doubt::Inconsistent(_))));
        assert_eq!(mock.requests().len(), 1);
    }
}

#[tokio::test]
async fn a_batch_failure_that_names_no_entry_of_ours_fails_them_all() {
    let result = |key: &str| {
        reply(
            200,
            "",
            &format!("<DeleteResult><Error><Key>{key}</Key><Code>InternalError</Code></Error></DeleteResult>"),
        )
    };
    let (_mock, store) = Mock::store(Flavor::Aws, &[result("b"), result("other")]).await;
    for expected in [[None, Some(ErrorKind::Unavailable)], [Some(ErrorKind::BadResponse); 2]] {
        let outcomes = store.remove(&bucket(), &[removal("a"), removal("b")], Replica::Follows).await;
        assert_eq!(outcomes.into_iter().map(kind).collect::<Vec<_>>(), expected);
    }
}

#[tokio::test]
async fn a_key_of_100_000_versions_is_listed_whole() {
    let ids: Vec<_> = (0..100_000).rev().map(|number| number.to_string()).collect();
    let page = |ids: &[String]| {
        let rows: Vec<_> = ids.iter().map(|id| ("k", id.as_str(), id == "99999")).collect();
        listing(ids.last().is_some_and(|id| id != "0"), &rows)
    };
    let (_mock, store) = Mock::store(Flavor::Aws, &ids.chunks(MAX_BATCH).map(page).collect::<Vec<_>>()).await;
    let history = store.history(&bucket(), "k").await.unwrap();
    assert_eq!(history.doubt, None);
    assert!(history.entries.iter().map(|entry| &entry.id).eq(ids.iter().rev()));
}

#[tokio::test]
async fn a_read_names_its_key_and_version_exactly_under_the_endpoints_path() {
    let mock = Mock::start(vec![reply(200, "", BUCKETS)]).await;
    let mut connection = connection(&format!("{}/base/", mock.endpoint), "key", SECRET);
    connection.region = "aws-global".to_owned();
    connection.credentials = super::Credentials::Keys {
        access_key_id: "key".to_owned(),
        secret_access_key: SECRET.to_owned(),
        session_token: Some("token".to_owned()),
    };
    let store = S3::connect(connection, Limiter::new(Limits::default())).await.unwrap();
    let every_ascii: String = ('\u{1}'..='\u{7f}').collect();
    let escape = |letter: char| match letter.is_ascii_alphanumeric() || "-_.~/".contains(letter) {
        true => letter.to_string(),
        false => format!("%{:02X}", letter as u8),
    };
    for (key, path) in [
        ("a", "a"),
        ("/a//b/", "/a//b/"),
        ("../a/./b", "../a/./b"),
        ("%2F+ é😀", "%252F%2B%20%C3%A9%F0%9F%98%80"),
        ("a?versionId=b#c", "a%3FversionId%3Db%23c"),
        (&every_ascii, &every_ascii.chars().map(escape).collect::<String>()),
    ] {
        super::objects::head(&store.view, &bucket(), key, Some("an id&x=+/")).await.unwrap();
        let head = mock.requests().pop().unwrap();
        for text in [
            &format!("HEAD /base/bucket/{path}?versionId=an%20id%26x%3D%2B%2F HTTP/1.1\r\n"),
            &format!("\nhost: {}\r\n", mock.endpoint.trim_start_matches("http://")),
            "\nx-amz-content-sha256: e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855\r\n",
            "\nx-amz-security-token: token\r\n",
            "/us-east-1/s3/aws4_request",
        ] {
            assert!(head.contains(text), "{text} in {head}");
        }
    }
    let sent = mock.requests().len();
    assert_eq!(kind(store.head(&bucket(), "", None).await), Some(ErrorKind::Rejected));
    assert_eq!(mock.requests().len(), sent);
}

#[tokio::test]
async fn an_upload_with_no_id_is_never_taken_for_its_object() {
    let (mock, store) = Mock::store(Flavor::Aws, &[reply(200, "etag: e\r\n", "")]).await;
    let upload = Upload { key: "k".to_owned(), id: String::new(), initiated: None };
    let kinds = [
        kind(store.put_part(&bucket(), &upload, 1, whole("body")).await),
        kind(store.complete_upload(&bucket(), &plain("k"), &upload, &[]).await),
        kind(store.abort_upload(&bucket(), &upload).await),
    ];
    assert_eq!((kinds, mock.requests()), ([Some(ErrorKind::Rejected); 3], vec![]));
}

#[tokio::test]
async fn documents_are_sent_as_the_api_reference_gives_them() {
    let mock = Mock::start(vec![reply(200, "", BUCKETS), reply(200, "", "<DeleteResult/>")]).await;
    let (flavor, region) = (Some(Flavor::Aws), "eu-west-1".to_owned());
    let connection = Connection { flavor, region, ..connection(&mock.endpoint, "key", SECRET) };
    let probed = Answers { conditional_delete: probe::Answer::Supported, ..Answers::default() };
    let store = S3::connect(connection, Limiter::new(Limits::default())).await.unwrap().knowing(&probed);
    let bucket = Bucket { versioning: Versioning::Unversioned, ..bucket() };
    let null = Removal { key: "b".to_owned(), id: "null".to_owned(), etag: "e".to_owned() };
    let retention = Retention { mode: RetentionMode::Compliance, until: "2030-01-01T00:00:00.4991Z".parse().unwrap() };
    let upload = Upload { key: "k".to_owned(), id: "u".to_owned(), initiated: None };
    assert_eq!(store.remove(&bucket, &[removal("a\r<&"), null], Replica::Follows).await, [Ok(()), Ok(())]);
    store.create_bucket("bucket", true).await.unwrap();
    store.put_tags(&bucket, "k", "id", &Tags::from([("a".to_owned(), String::new())])).await.unwrap();
    store.put_retention(&bucket, "k", "id", retention).await.unwrap();
    store.put_legal_hold(&bucket, "k", "id", true).await.unwrap();
    store
        .complete_upload(&bucket, &plain("k"), &upload, &[Part { number: 1, etag: "e".to_owned(), checksum: None }])
        .await
        .unwrap_err();
    let objects = "<Object><Key>a&#xD;&lt;&amp;</Key><VersionId>id</VersionId></Object>\
                   <Object><Key>b</Key><ETag>&quot;e&quot;</ETag></Object><Quiet>true</Quiet>";
    let lock = "<Mode>COMPLIANCE</Mode><RetainUntilDate>2030-01-01T00:00:00.5Z</RetainUntilDate>";
    let part = "<Part><ETag>&quot;e&quot;</ETag><PartNumber>1</PartNumber></Part>";
    let expected = [
        ("POST /bucket/?delete", "Delete", objects),
        ("PUT /bucket/", "CreateBucketConfiguration", "<LocationConstraint>eu-west-1</LocationConstraint>"),
        ("PUT /bucket/k?versionId=id&tagging", "Tagging", "<TagSet><Tag><Key>a</Key><Value></Value></Tag></TagSet>"),
        ("PUT /bucket/k?versionId=id&retention", "Retention", lock),
        ("PUT /bucket/k?versionId=id&legal-hold", "LegalHold", "<Status>ON</Status>"),
        ("POST /bucket/k?uploadId=u", "CompleteMultipartUpload", part),
    ];
    assert_eq!(mock.requests().len(), expected.len());
    for (request, (line, root, inner)) in mock.requests().iter().zip(expected) {
        let document = format!("\r\n\r\n<{root} xmlns=\"http://s3.amazonaws.com/doc/2006-03-01/\">{inner}</{root}>");
        assert!(request.starts_with(&format!("{line} HTTP")) && request.ends_with(&document), "{request}");
        assert!(request.contains("content-md5: ") && request.contains("content-type: application/xml"), "{request}");
    }
}

#[tokio::test]
async fn buckets_are_paged_and_left_out_only_where_the_store_refuses_their_region() {
    let page = |buckets: &[(&str, &str)], more: &str| {
        let row = |(name, region): &(&str, &str)| {
            format!("<Bucket><Name>{name}</Name><BucketRegion>{region}</BucketRegion></Bucket>")
        };
        let rows: String = buckets.iter().map(row).collect();
        reply(200, "", &format!("<ListAllMyBucketsResult><Buckets>{rows}</Buckets>{more}</ListAllMyBucketsResult>"))
    };
    let answers = [
        page(&[("a", "eu-west-1"), ("b", "us-east-1")], "<ContinuationToken>next</ContinuationToken>"),
        page(&[("c", "default"), ("d", ""), ("e", "eu-west-1")], ""),
        reply(200, "", "<VersioningConfiguration/>"),
        reply(301, "x-amz-bucket-region: eu-west-1\r\n", ""),
    ];
    let (mock, store) = Mock::store(Flavor::Aws, &answers).await;
    assert_eq!(store.bucket_names().await.unwrap(), ["b", "c", "d"]);
    assert!(mock.heads.lock()[..3].iter().all(|request| request.starts_with("GET /?max-buckets=")));
    assert!(mock.requests()[1].contains("continuation-token=next"));
    let error = store.bucket("a").await.unwrap_err();
    assert!(error.kind == ErrorKind::Rejected && error.detail.contains("is in region eu-west-1"), "{error}");
}

#[tokio::test]
async fn aws_is_never_sent_a_removal_of_null_that_could_take_a_write() {
    let (mock, store) = Mock::store(Flavor::Aws, &[reply(204, "", "")]).await;
    let null = [Removal { key: "k".to_owned(), id: "null".to_owned(), etag: "e".to_owned() }];
    let suspended = Bucket { versioning: Versioning::Suspended, ..bucket() };
    let error = store.remove(&suspended, &null, Replica::Follows).await.remove(0).unwrap_err();
    assert!(error.detail.ends_with("Enable versioning on the bucket") && mock.requests().is_empty(), "{error}");
    assert_eq!(store.remove(&bucket(), &null, Replica::Follows).await, [Ok(())]);
    assert!(mock.requests()[0].contains("versionId=null") && !mock.requests()[0].contains("if-match"));
}

#[tokio::test]
async fn a_removal_that_mfa_delete_refuses_says_so() {
    let settings = "<VersioningConfiguration><MfaDelete>Enabled</MfaDelete></VersioningConfiguration>";
    let (_mock, store) = Mock::store(Flavor::Aws, &[reply(200, "", settings), error(403, "AccessDenied")]).await;
    let bucket = store.bucket("bucket").await.unwrap();
    let error = store.remove(&bucket, &[removal("k")], Replica::Follows).await.remove(0).unwrap_err();
    assert!(error.detail.contains("MFA delete"), "{error}");
}
