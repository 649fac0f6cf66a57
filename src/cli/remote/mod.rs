//! Takes a store as people have it written down, and gives its endpoint and keys: a URL with the keys in variables,
//! an `mc` alias, an rclone remote or an AWS profile. No message quotes a value, since any may be a secret.

mod aws;
mod mc;
mod rclone;

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use http::Uri;
use ini::{Ini, ParseOption};

use super::input;
use crate::store::s3::{Connection, Credentials};

pub const FORMS: &str = "a URL, mc:ALIAS, rclone:REMOTE or aws:PROFILE";
const DEFAULT_REGION: &str = "us-east-1";

#[derive(Default)]
struct Remote {
    /// `None` is AWS.
    endpoint: Option<String>,
    region: Option<String>,
    virtual_host: Option<bool>,
    ca_bundle: Option<PathBuf>,
    access_key_id: Option<String>,
    secret_access_key: Option<String>,
    session_token: Option<String>,
}

/// What flags say of a store. Each takes the place of what its own settings say.
#[derive(Default)]
pub struct Overrides<'a> {
    pub region: Option<&'a str>,
    pub ca_bundle: Option<&'a Path>,
}

/// With a URL, the keys are in the variables that begin with `variables`, such as `AWS` or `SLUICE_FROM`.
pub fn connection(given: &str, variables: &str, overrides: &Overrides<'_>) -> anyhow::Result<Connection> {
    let (remote, lacking) = match given.trim().split_once(':') {
        Some(("mc", alias)) => (mc::read(alias.trim_end_matches('/'))?, "the alias has no keys".to_owned()),
        Some(("rclone", name)) => (rclone::read(name.trim_end_matches(':'))?, rclone::NO_KEYS.to_owned()),
        Some(("aws", profile)) => (aws::read(profile)?, aws::NO_KEYS.to_owned()),
        Some(("http" | "https", _)) => {
            let [access_key_id, secret_access_key, session_token] =
                ["ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN"]
                    .map(|name| variable(&format!("{variables}_{name}")));
            let endpoint = Some(given.trim().to_owned());
            let region = variable(&format!("{variables}_REGION"));
            let remote =
                Remote { endpoint, region, access_key_id, secret_access_key, session_token, ..Remote::default() };
            (remote, format!("set the variables {variables}_ACCESS_KEY_ID and {variables}_SECRET_ACCESS_KEY"))
        }
        _ => bail!("it must be {FORMS}, such as https://s3.example.com or mc:local"),
    };
    let region = overrides.region.map(str::to_owned).or(remote.region).unwrap_or_else(|| DEFAULT_REGION.into());
    let virtual_host = remote.virtual_host.unwrap_or(remote.endpoint.is_none());
    let endpoint = remote.endpoint.unwrap_or_else(|| format!("https://s3.{region}.amazonaws.com"));
    ensure!(!endpoint.contains('@'), "a URL must not have keys in it; {lacking}");
    let uri: Uri =
        endpoint.parse().ok().context("the endpoint is not a URL; it must have no quotes, spaces or comment")?;
    ensure!(uri.query().is_none(), "the endpoint must have no query");
    let host = uri.authority().context("the endpoint has no host")?.as_str();
    let (access_key_id, secret_access_key) = remote.access_key_id.zip(remote.secret_access_key).context(lacking)?;
    let ca_bundle = overrides.ca_bundle.or(remote.ca_bundle.as_deref());
    Ok(Connection {
        name: host.replace(|char: char| !char.is_ascii_alphanumeric() && char != '.', "-").to_ascii_lowercase(),
        endpoint: endpoint.trim_end_matches('/').to_owned(),
        region,
        virtual_host,
        flavor: None,
        credentials: Credentials::Keys { access_key_id, secret_access_key, session_token: remote.session_token },
        ca_bundle: ca_bundle.map(input::read).transpose()?.map(String::into_bytes),
        filers: None,
    })
}

fn filled(value: &str) -> Option<String> {
    Some(value.trim().to_owned()).filter(|value| !value.is_empty())
}

pub fn variable(name: &str) -> Option<String> {
    filled(&std::env::var(name).ok()?)
}

fn in_home(path: &str) -> anyhow::Result<PathBuf> {
    Ok(std::env::home_dir().context("there is no home folder")?.join(path))
}

/// Values are taken as they stand, since a secret can have quotes and backslashes.
fn parse_ini(text: &str, path: &Path) -> anyhow::Result<Ini> {
    let options = ParseOption { enabled_quote: false, enabled_escape: false, ..ParseOption::default() };
    // The library takes a comment that is indented for the start of a name.
    let text: Vec<_> = text.lines().map(str::trim_start).collect();
    Ini::load_from_str_opt(&text.join("\n"), options)
        .map_err(|error| anyhow!("{}: cannot read line {}", path.display(), error.line))
}

/// For a name that the file lacks.
fn not_among<'n>(what: &str, path: &Path, names: impl Iterator<Item = &'n str>) -> anyhow::Error {
    anyhow!("{} has no such {what}; it has {:?}", path.display(), names.collect::<Vec<_>>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_comment_takes_no_line_but_its_own_and_a_secret_stays_as_it_is() {
        let text = "[a]\r\n  # old\r\nurl = http://h:1\r\n\t; b\r\n[b]\r\n  secret = \"x\\#;=y \r\n";
        let ini = parse_ini(text, Path::new("config")).unwrap();
        let found = [ini.get_from(Some("a"), "url"), ini.get_from(Some("b"), "secret")];
        assert_eq!(found, [Some("http://h:1"), Some("\"x\\#;=y")]);
    }
}
