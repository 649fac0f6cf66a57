//! Finds the bucket in a `Host` header. Only the store knows its domains, so it is asked: its refusal of an unsigned
//! request names the bucket that it took the request to be for.

use std::net::IpAddr;
use std::time::Duration;

use http::uri::Authority;
use http::{Request, header};
use http_body_util::{BodyExt, Limited};

use super::answer::{Fault, whole};
use super::links::Links;
use super::memo::Memo;
use super::switchboard::{Place, Switchboard};
use crate::store::s3::Element;

const PROBE_BUCKET: &str = "sluice-host-probe";
const LIFE: Duration = Duration::from_secs(60);
const PATIENCE: Duration = Duration::from_secs(3);
const MAX_REPLY_BYTES: usize = 16 << 10;
const MAX_HOST_BYTES: usize = 262;

pub struct Hosts {
    /// As `--domain` gives them, for stores that do not tell.
    domains: Vec<String>,
    told: Memo<(Place, String), Told>,
    /// The pools that have just failed to answer.
    silent: Memo<Place, ()>,
}

/// In the order of how much it says.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Told {
    Nothing,
    InPath,
    InHost(String),
}

impl Hosts {
    pub fn new(mut domains: Vec<String>) -> Self {
        domains.iter_mut().for_each(|domain| domain.make_ascii_lowercase());
        domains.sort_by_key(|domain| std::cmp::Reverse(domain.len()));
        Self { domains, told: Memo::new(LIFE), silent: Memo::new(LIFE / 2) }
    }

    pub async fn bucket_in(&self, host: &str, links: &Links, board: &Switchboard) -> Result<Option<String>, Fault> {
        let authority =
            host.parse::<Authority>().ok().filter(|_| host.len() <= MAX_HOST_BYTES).ok_or(Fault::Malformed)?;
        let name = authority.host();
        if !name.contains('.') || name.parse::<IpAddr>().is_ok() {
            return Ok(None);
        }
        let name = name.to_ascii_lowercase();
        for domain in &self.domains {
            match name.strip_suffix(domain).map(|rest| rest.strip_suffix('.').ok_or(rest)) {
                Some(Ok(bucket)) => return Ok(Some(bucket.to_owned())),
                Some(Err("")) => return Ok(None),
                _ => {}
            }
        }
        let mut told = self.told.get(&(None, host.to_owned())).filter(|told| *told != Told::Nothing);
        if told.is_none() {
            let places: Vec<_> = [None].into_iter().chain(board.targets().into_iter().map(Some)).collect();
            for place in &places {
                told = told.max(Box::pin(self.ask(links, place, host)).await);
                if told > Some(Told::Nothing) {
                    break;
                }
            }
        }
        match told.ok_or(Fault::NoRoute)? {
            Told::InHost(bucket) => Ok(Some(bucket)),
            Told::Nothing if name.match_indices('.').any(|(at, _)| board.has_route(&name[..at])) => {
                Err(Fault::UnknownDomain)
            }
            Told::InPath | Told::Nothing => Ok(None),
        }
    }

    /// Whether this pool is known to miss the bucket in that host name.
    pub async fn is_unserved(&self, links: &Links, place: &Place, host: &str) -> bool {
        self.ask(links, place, host).await == Some(Told::InPath)
    }

    /// `None` if the pool does not answer.
    async fn ask(&self, links: &Links, place: &Place, host: &str) -> Option<Told> {
        let key = (place.clone(), host.to_owned());
        if let Some(told) = self.told.get(&key) {
            return Some(told);
        }
        if self.silent.get(place).is_some() {
            return None;
        }
        let asking = async {
            let request = Request::get(format!("/{PROBE_BUCKET}/probe")).header(header::HOST, host).body(()).ok()?;
            let reply = links.known(place)?.upstream.send(request.into_parts().0, whole("")).await.ok();
            // It may be a proxy's answer for a store that is off.
            let reply = reply.filter(|reply| !reply.status().is_server_error())?;
            let body =
                Limited::new(reply.into_body(), MAX_REPLY_BYTES).collect().await.ok().unwrap_or_default().to_bytes();
            let is_in_host = |bucket: &&str| {
                host.to_ascii_lowercase().strip_prefix(*bucket).is_some_and(|rest| rest.starts_with('.'))
            };
            Some(match Element::parse(&body).as_ref().and_then(|error| error.get("BucketName")) {
                Some(PROBE_BUCKET) => Told::InPath,
                named => named.filter(is_in_host).map_or(Told::Nothing, |bucket| Told::InHost(bucket.to_owned())),
            })
        };
        let told = tokio::time::timeout(PATIENCE, asking).await.inspect_err(|_| self.silent.put(place.clone(), ()));
        Some(self.told.put(key, told.ok()??))
    }
}
