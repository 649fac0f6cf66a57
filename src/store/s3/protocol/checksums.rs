//! Additional checksums in headers. The target checks the source's own value, so none is worked out here.

use crate::store::Checksum;
use crate::store::s3::client::{Reply, Request};
use crate::store::s3::xml::Element;

const TYPE: &str = "x-amz-checksum-type";
const FULL_OBJECT: &str = "FULL_OBJECT";
const HEADERS: [(&str, &str); 5] = [
    ("CRC32", "x-amz-checksum-crc32"),
    ("CRC32C", "x-amz-checksum-crc32c"),
    ("CRC64NVME", "x-amz-checksum-crc64nvme"),
    ("SHA1", "x-amz-checksum-sha1"),
    ("SHA256", "x-amz-checksum-sha256"),
];

pub fn asking(request: Request<'_>) -> Request<'_> {
    request.header("x-amz-checksum-mode", "ENABLED")
}

/// `is_of_upload`: the answer is about the whole of a multipart version.
pub fn named_in(reply: &Reply, is_of_upload: bool) -> Option<Checksum> {
    let (algorithm, value) = HEADERS.iter().find_map(|(algorithm, name)| Some((*algorithm, reply.header(name)?)))?;
    let is_full = algorithm == "CRC64NVME" || reply.header(TYPE) == Some(FULL_OBJECT);
    Some(Checksum {
        algorithm,
        value: value.to_owned(),
        is_composite: value.contains('-') || (is_of_upload && !is_full),
    })
}

/// From a listing of an upload's parts.
pub fn of_part(part: &Element) -> Option<Checksum> {
    HEADERS.iter().find_map(|(algorithm, _)| {
        let value = part.get(&format!("Checksum{algorithm}")).filter(|value| !value.is_empty())?;
        Some(Checksum { algorithm, value: value.to_owned(), is_composite: false })
    })
}

/// For a request whose body has this checksum.
pub fn with_value<'a>(request: Request<'a>, checksum: Option<&Checksum>) -> Request<'a> {
    match checksum.and_then(|checksum| Some((HEADERS.iter().find(|it| it.0 == checksum.algorithm)?.1, &checksum.value)))
    {
        Some((name, value)) => request.header(name, value.as_str()),
        None => request,
    }
}

pub fn beginning<'a>(request: Request<'a>, checksum: Option<&Checksum>) -> Request<'a> {
    let request = request.header("x-amz-checksum-algorithm", checksum.map(|checksum| checksum.algorithm));
    request.header(TYPE, checksum.filter(|checksum| !checksum.is_composite).map(|_| FULL_OBJECT))
}

/// A composite one follows from the parts.
pub fn completing<'a>(request: Request<'a>, checksum: Option<&Checksum>) -> Request<'a> {
    let full = checksum.filter(|checksum| !checksum.is_composite);
    with_value(request, full).header(TYPE, full.map(|_| FULL_OBJECT))
}
