//! A remote of rclone's: from `rclone.conf`, and the variables `RCLONE_CONFIG_<REMOTE>_<OPTION>`.

use std::path::PathBuf;

use anyhow::ensure;
use ini::Ini;

use super::{Remote, filled, in_home, not_among, parse_ini, variable};
use crate::cli::input;

pub const NO_KEYS: &str = "the remote has no access_key_id and secret_access_key of its own";

fn path() -> anyhow::Result<PathBuf> {
    if let Some(path) = variable("RCLONE_CONFIG") {
        return Ok(path.into());
    }
    let folder = variable("XDG_CONFIG_HOME").map_or_else(|| in_home(".config"), |folder| Ok(folder.into()))?;
    let (usual, older) = (folder.join("rclone/rclone.conf"), in_home(".rclone.conf")?);
    Ok(if !usual.exists() && older.exists() { older } else { usual })
}

pub fn read(name: &str) -> anyhow::Result<Remote> {
    let set = |option: &str| variable(&format!("RCLONE_CONFIG_{name}_{option}").to_uppercase());
    let (path, mut config) = (path()?, Ini::new());
    if set("type").is_none() {
        let text = input::read(&path)?;
        ensure!(!text.contains("RCLONE_ENCRYPT_V"), "{} is encrypted; give a URL instead", path.display());
        config = parse_ini(&text, &path)?;
        config.section(Some(name)).ok_or_else(|| not_among("remote", &path, config.sections().flatten()))?;
    }
    let option = |option: &str| set(option).or_else(|| filled(config.get_from(Some(name), option)?));
    ensure!(
        option("type").as_deref() == Some("s3"),
        "the remote's type must be s3, with no quotes or comment on its line"
    );
    let with_scheme =
        |endpoint: String| if endpoint.contains("://") { endpoint } else { format!("https://{endpoint}") };
    let endpoint = option("endpoint").map(with_scheme);
    let is_aws = option("provider").is_none_or(|provider| provider.eq_ignore_ascii_case("AWS"));
    ensure!(endpoint.is_some() || is_aws, "the remote has no endpoint");
    Ok(Remote {
        endpoint,
        region: option("region").filter(|region| !region.starts_with("other-v")),
        virtual_host: option("force_path_style").map(|is_path| is_path.eq_ignore_ascii_case("false")),
        access_key_id: option("access_key_id"),
        secret_access_key: option("secret_access_key"),
        session_token: option("session_token"),
        ca_bundle: None,
    })
}
