//! An alias of MinIO's client: from `MC_HOST_<alias>`, or from its `config.json`.

use std::path::PathBuf;

use anyhow::{Context, anyhow};
use serde_json::Value;

use super::{Remote, filled, in_home, not_among, variable};
use crate::cli::input;

pub fn read(alias: &str) -> anyhow::Result<Remote> {
    if let Some(url) = variable(&format!("MC_HOST_{alias}")) {
        return of_url(&url).with_context(|| format!("MC_HOST_{alias} must be like https://KEY:SECRET@host"));
    }
    let path = variable("MC_CONFIG_DIR")
        .map_or_else(|| in_home(".mc"), |folder| Ok(PathBuf::from(folder)))?
        .join("config.json");
    let config: Value = serde_json::from_str(&input::read(&path)?)
        .map_err(|error| anyhow!("{}: line {} is not JSON", path.display(), error.line()))?;
    // Before 2020 they were called hosts.
    let aliases = config.get("aliases").or(config.get("hosts")).and_then(Value::as_object);
    let names = || aliases.into_iter().flatten().map(|(name, _)| name.as_str());
    let found = aliases.and_then(|all| all.get(alias)).ok_or_else(|| not_among("alias", &path, names()))?;
    let field = |name: &str| filled(found[name].as_str()?);
    Ok(Remote {
        endpoint: Some(field("url").context("the alias has no url")?),
        virtual_host: Some(field("path").is_some_and(|path| path == "off")),
        access_key_id: field("accessKey"),
        secret_access_key: field("secretKey"),
        session_token: field("sessionToken"),
        ..Remote::default()
    })
}

/// mc takes the keys as they stand, with no percent-decoding.
fn of_url(url: &str) -> Option<Remote> {
    let (scheme, rest) = url.split_once("://")?;
    let (keys, host) = rest.rsplit_once('@')?;
    let mut keys = keys.splitn(3, ':').map(filled);
    let (access_key_id, secret_access_key, session_token) = (keys.next()?, keys.next()?, keys.next().flatten());
    let endpoint = Some(format!("{scheme}://{host}"));
    Some(Remote { endpoint, access_key_id, secret_access_key, session_token, ..Remote::default() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_in_a_url_may_have_any_sign_but_a_colon() {
        let Remote { endpoint, secret_access_key, session_token, .. } =
            of_url("http://id:a/b+c@d%20:tok@h:9000").unwrap();
        assert_eq!(
            [endpoint, secret_access_key, session_token].map(Option::unwrap),
            ["http://h:9000", "a/b+c@d%20", "tok"]
        );
        assert!(of_url("http://h:9000").is_none());
    }
}
