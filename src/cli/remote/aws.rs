//! A profile of the AWS CLI's, from its two files. Only keys that are written there count: nothing is run or asked.

use std::path::PathBuf;

use anyhow::ensure;
use ini::Ini;

use super::{Remote, filled, in_home, not_among, parse_ini, variable};
use crate::cli::input;

pub const NO_KEYS: &str = "the profile has no aws_access_key_id and aws_secret_access_key of its own";

fn file(name: &str, usual: &str) -> anyhow::Result<(Ini, PathBuf)> {
    let path = variable(name).map_or_else(|| in_home(usual), |path| Ok(path.into()))?;
    let has_text = path.metadata().is_ok_and(|file| file.len() > 0);
    Ok((if has_text { parse_ini(&input::read(&path)?, &path)? } else { Ini::new() }, path))
}

pub fn read(profile: &str) -> anyhow::Result<Remote> {
    let (credentials, path) = file("AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials")?;
    let (config, _) = file("AWS_CONFIG_FILE", ".aws/config")?;
    let settings = config.section(Some(format!("profile {profile}")));
    let settings = settings.or_else(|| config.section(Some(profile)).filter(|_| profile == "default"));
    let sections: Vec<_> = credentials.section(Some(profile)).into_iter().chain(settings).collect();
    if sections.is_empty() {
        return Err(not_among("profile", &path, credentials.sections().flatten()));
    }
    let get = |name: &str| {
        let mut all = sections.iter().flat_map(|section| section.iter());
        all.find(|(own, _)| own.eq_ignore_ascii_case(name)).and_then(|(_, value)| filled(value))
    };
    // Its keys would be those that assume the role, and may have other rights.
    ensure!(get("role_arn").is_none(), "{NO_KEYS}: it assumes a role");
    let services = get("services").and_then(|name| config.section(Some(format!("services {name}"))));
    let of_s3 = services.into_iter().flat_map(|services| services.iter().skip_while(|(name, _)| *name != "s3").skip(1));
    let endpoint = of_s3.take_while(|(_, value)| !value.is_empty()).find(|(name, _)| *name == "endpoint_url");
    let endpoint = endpoint.and_then(|(_, url)| filled(url)).or_else(|| get("endpoint_url"));
    Ok(Remote {
        // One variable cannot be meant for both stores, so it counts only where the profile is silent.
        endpoint: endpoint.or_else(|| variable("AWS_ENDPOINT_URL_S3")).or_else(|| variable("AWS_ENDPOINT_URL")),
        region: get("region"),
        virtual_host: get("addressing_style").filter(|style| style != "auto").map(|style| style == "virtual"),
        ca_bundle: get("ca_bundle").map(PathBuf::from),
        access_key_id: get("aws_access_key_id"),
        secret_access_key: get("aws_secret_access_key"),
        session_token: get("aws_session_token"),
    })
}
