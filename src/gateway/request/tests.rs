use bytes::Bytes;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

fn head(line: &str, headers: &[(&str, &str)]) -> Option<Parts> {
    let (method, uri) = line.split_once(' ')?;
    let request = headers
        .iter()
        .fold(http::Request::builder().method(method).uri(uri), |it, (name, value)| it.header(*name, *value));
    Some(request.body(()).ok()?.into_parts().0)
}

fn of(line: &str, headers: &[(&str, &str)]) -> Operation {
    Operation::of(&head(line, headers).unwrap(), None)
}

fn keys(keys: &[(&str, Change)]) -> Effect {
    Effect::Keys(keys.iter().map(|(key, change)| ((*key).to_owned(), *change)).collect())
}

fn names(effect: &Effect, key: &str) -> bool {
    matches!(effect, Effect::Keys(keys) if keys.iter().any(|(name, _)| name == key)) || *effect == Effect::Unknown
}

fn form_of(key: &str, file: &str) -> Effect {
    let body = format!(
        "--b\r\nContent-Disposition: form-data; name=\"Key\"\r\n\r\n{key}\r\n\
         --b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"{file}\"\r\n\r\nthe start of the"
    );
    let head = head("POST /b", &[("content-type", "multipart/form-data; boundary=b")]).unwrap();
    let mut operation = Operation::of(&head, None);
    assert_eq!(operation.kind, Kind::Form);
    bodies::form(&mut operation, &head.headers, body.into())
}

#[test]
fn each_kind_of_request_is_told_apart() {
    use Change::{Destroyed, Written};
    let written = |change| Kind::Write(keys(&[("k", change)]));
    let marker = |id: Option<&str>| Kind::Page(Cursor::Marker("a b".into(), id.map(Into::into)));
    for (line, kind) in [
        ("GET /b/k?versionId=1", Kind::Read),
        ("GET /b?list-type=2&continuation-token=t%3D", Kind::Page(Cursor::Token("t=".into()))),
        ("GET /b?list-type=2&continuation-token=", Kind::Read),
        ("GET /b/?marker=a%20b", marker(None)),
        ("GET /b?versions&key-marker=a+b&version-id-marker=7", marker(Some("7"))),
        ("POST /b/k?select&select-type=2", Kind::Read),
        ("PUT /b/k?x-id=PutObject", written(Written)),
        ("PUT /b/k?tagging&versionId=1", written(Written)),
        ("DELETE /b/k?tagging&versionId=1", written(Written)),
        ("DELETE /b/k", written(Written)),
        ("DELETE /b/k?versionId=1", written(Destroyed)),
        ("POST /b/k?uploads", Kind::Write(Effect::Nothing)),
        ("PUT /b/k?partNumber=1&uploadId=u&X-Amz-Signature=s", Kind::Upload("u".into())),
        ("PUT /b/k?uploadId=u", written(Written)),
        ("PUT /b/k?uploadId=u&partNumber=1&tagging", written(Written)),
        ("DELETE /b/k?uploadId=u", Kind::Upload("u".into())),
        ("DELETE /b/k?uploadId=", written(Written)),
        ("POST /b/k?uploadId=u", Kind::CompleteUpload("u".into())),
        ("POST /b?delete", Kind::DeleteObjects),
        ("PUT /b/", Kind::CreateBucket),
        ("PUT /b?policy", Kind::Write(Effect::Settings)),
        ("DELETE /b?cors", Kind::Write(Effect::Settings)),
        ("DELETE /b", Kind::Write(Effect::Unknown)),
        ("DELETE /b?website", Kind::Write(Effect::Unknown)),
        ("PATCH /b/k", Kind::Write(Effect::Unknown)),
        ("PUT /b/%FF", Kind::Write(Effect::Unknown)),
        ("PUT /b/k?X-Amz-Meta-Snowball-Auto-Extract=true", Kind::Write(Effect::Unknown)),
    ] {
        let operation = of(line, &[]);
        assert_eq!((&*operation.bucket, operation.kind), ("b", kind), "{line}");
    }
    assert_eq!(of("DELETE /b/k", &[("x-minio-force-delete", "true")]).kind, Kind::Write(Effect::Unknown));
}

#[test]
fn a_key_counts_under_every_name_that_a_store_may_give_it() {
    let Kind::Write(effect) = of("PUT //b//a%5Cb/./c//d/../e", &[]).kind else { panic!() };
    for name in [r"/a\b/./c//d/../e", r"a\b/./c//d/../e", "a/b/c/e"] {
        assert!(names(&effect, name) && effect != Effect::Unknown, "{name}");
    }
    assert!(of("GET /b/../other/k", &[]).climbs() && of("PUT /b/k", &[("x-amz-copy-source", "b/%2E%2E/o/k")]).climbs());
    assert!(!of("GET /b/a/../k", &[]).climbs());
}

#[test]
fn the_signer_the_copy_source_and_version_ids_are_found() {
    let v4 = "AWS4-HMAC-SHA256 Credential=a/b/20260101/eu/s3/aws4_request, SignedHeaders=host, Signature=0";
    let signer =
        |line: &str, headers: &[(&str, &str)]| of(line, headers).signer.map(|(id, region)| format!("{id} {region}"));
    assert_eq!(signer("GET /", &[("authorization", v4)]).unwrap(), "a/b eu");
    assert_eq!(signer("GET /", &[("authorization", "AWS id:c2ln")]).unwrap(), "id ");
    assert_eq!(signer("GET /b/k?X-Amz-Credential=id%2F20260101%2Feu%2Fs3%2Faws4_request", &[]).unwrap(), "id eu");
    assert_eq!(signer("GET /b/k", &[]), None);
    let copy = of("PUT /b/k", &[("x-amz-copy-source", "/from/a%20b?versionId=7")]);
    assert_eq!((copy.copies_from.unwrap().0.as_str(), copy.names_version), ("from", true));
    assert!(!of("GET /b/k?versionId=null", &[]).names_version);
}

#[test]
fn a_form_names_its_key_with_the_files_name_filled_in() {
    assert_eq!(form_of("k", "f"), keys(&[("k", Change::Written)]));
    let effect = form_of("up/${filename}", "dir/f.txt");
    assert!(effect != Effect::Unknown && names(&effect, "up/f.txt") && names(&effect, "up/dir/f.txt"));
    assert_eq!(form_of(&"${filename}".repeat(1000), &"f".repeat(10_000)), Effect::Unknown);
}

#[test]
fn a_body_that_cannot_be_read_may_change_any_key() {
    for body in
        ["", "<Delete><Object><Key>k</Key>", "<Delete/>", "5\r\n<Delete><Object><Key>a\rb</Key></Object></Delete>"]
    {
        assert_eq!(bodies::deletes(&mut Operation::default(), body.as_bytes()), Effect::Unknown, "{body}");
    }
}

fn settings() -> Config {
    Config { rng_seed: RngSeed::Fixed(14), failure_persistence: None, ..Config::default() }
}

proptest! {
    #![proptest_config(settings())]

    #[test]
    fn a_write_names_its_key_in_either_style(key in "\\PC{1,40}", method in "PUT|DELETE", in_host: bool) {
        let path = utf8_percent_encode(&key, NON_ALPHANUMERIC).to_string().replace("%2F", "/");
        let head = head(&format!("{method} {}/{path}", if in_host { "" } else { "/b" }), &[]).unwrap();
        let operation = Operation::of(&head, in_host.then_some("b"));
        prop_assert_eq!((&*operation.bucket, &operation.key), ("b", &key));
        prop_assert!(matches!(&operation.kind, Kind::Write(effect) if names(effect, &key)));
    }

    #[test]
    fn a_batch_of_deletes_names_every_key(all in prop::collection::vec(("\\PC{1,20}", any::<bool>()), 1..8)) {
        let object = |(key, by_id): &(String, bool)| {
            let id = if *by_id { "<VersionId>7</VersionId>" } else { "" };
            format!("<Object><Key>{}</Key>{id}</Object>", quick_xml::escape::escape(key))
        };
        let body = format!("<?xml version=\"1.0\"?>\n<Delete>{}</Delete>", all.iter().map(object).collect::<String>());
        let mut operation = Operation::default();
        let effect = bodies::deletes(&mut operation, body.as_bytes());
        prop_assert!(all.iter().all(|(key, _)| names(&effect, key)));
        prop_assert_eq!(operation.names_version, all.iter().any(|(_, by_id)| *by_id));
    }

    #[test]
    fn a_form_names_any_key(key in "\\PC{1,40}") {
        let stored = key.replace("${filename}", "f");
        prop_assert!(names(&form_of(&key, "f"), &stored));
    }

    #[test]
    fn only_a_select_or_work_on_an_upload_escapes_the_hold(
        method in "PUT|POST|DELETE|PATCH|COPY",
        path in "(/[a-c.%2F]{0,4}){1,3}",
        query in prop::collection::vec("uploadId=u|uploadId|partNumber=1|partNumber|select|uploads|delete|tagging|versionId=1|[a-z]{1,3}", 0..4),
        body: Vec<u8>,
    ) {
        let head = head(&format!("{method} {path}?{}", query.join("&")), &[("content-type", "multipart/form-data; boundary=b")]).unwrap();
        let mut operation = Operation::of(&head, None);
        let has = |name: &str| query.iter().any(|own| own == name);
        match operation.kind {
            Kind::Read => prop_assert!(method == "POST" && has("select") && !has("tagging")),
            Kind::Upload(_) => prop_assert!(has("uploadId=u") && !has("tagging") && (method == "DELETE" || has("partNumber=1"))),
            Kind::Page(_) => prop_assert!(false),
            _ => {}
        }
        prop_assert_eq!(bodies::form(&mut operation, &head.headers, Bytes::from(body)), Effect::Unknown);
    }
}
