//! The keys of the two kinds of write that name them in their bodies. What cannot be read may change any key.

use std::convert::Infallible;

use bytes::Bytes;
use futures::{FutureExt, StreamExt, stream};
use http::{HeaderMap, header};

use super::{Operation, effect_on, scoped};
use crate::core::history::NULL_ID;
use crate::core::routing::protocol::Change;
use crate::gateway::switchboard::Effect;
use crate::store::s3::Element;

const FILE_NAME: &str = "${filename}";

pub fn boundary(headers: &HeaderMap) -> Option<String> {
    multer::parse_boundary(headers.get(header::CONTENT_TYPE)?.to_str().ok()?).ok()
}

/// The effect of a DeleteObjects.
pub fn deletes(operation: &mut Operation, body: &[u8]) -> Effect {
    let Some(document) = Element::parse(body) else { return Effect::Unknown };
    let mut keys = Vec::new();
    for object in document.all("Object") {
        let ids = || object.all("VersionId").map(|id| id.text.as_str()).filter(|id| !id.is_empty());
        operation.names_version |= ids().any(|id| id != NULL_ID);
        let change = if ids().next().is_some() { Change::Destroyed } else { Change::Written };
        keys.extend(object.all("Key").map(|key| (key.text.as_str(), change)));
    }
    // Go's parser turns a raw carriage return in a key into a line feed, and others do not.
    if keys.is_empty() || keys.iter().any(|(key, _)| key.contains('\r')) { Effect::Unknown } else { effect_on(keys) }
}

/// The effect of a POST form, given its start up to the file.
pub fn form(operation: &mut Operation, headers: &HeaderMap, start: Bytes) -> Effect {
    let Some(boundary) = boundary(headers) else { return Effect::Unknown };
    // The stream never ends, as the form may go on.
    let chunks = stream::iter([Ok::<_, Infallible>(start)]).chain(stream::pending());
    let mut parts = multer::Multipart::new(chunks, boundary);
    let read = async {
        let mut keys = Vec::new();
        loop {
            let field = parts.next_field().await.ok()??;
            let name = field.name()?.to_ascii_lowercase();
            if name == "file" {
                // Go would prefer such a name.
                let has_two = field.headers().get(header::CONTENT_DISPOSITION)?.as_bytes().contains(&b'*');
                return Some((keys, field.file_name().map(str::to_owned).filter(|_| !has_two)));
            }
            let text = String::from_utf8(field.bytes().await.ok()?.into());
            match &*name {
                "key" => keys.push(text.ok()?),
                "x-amz-credential" => operation.signer = scoped(&text.ok()?),
                "awsaccesskeyid" => operation.signer = Some((text.ok()?, String::new())),
                "x-minio-fanout-list" => return None,
                _ => {}
            }
        }
    };
    let Some((keys, file)) = read.now_or_never().flatten() else { return Effect::Unknown };
    let keys = match (&keys[..], file) {
        ([key], _) if !key.contains(FILE_NAME) => vec![key.clone()],
        // Go takes the folders off a file's name, and a store may leave the variable as it is.
        ([key], Some(file)) if key.matches(FILE_NAME).count() == 1 => {
            [&*file, file.rsplit('/').next().unwrap_or_default(), FILE_NAME]
                .map(|name| key.replace(FILE_NAME, name))
                .into()
        }
        _ => return Effect::Unknown,
    };
    effect_on(keys.iter().map(|key| (key.as_str(), Change::Written)))
}
