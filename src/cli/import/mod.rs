//! `sluice import`: takes an S3 lifecycle configuration, and prints a LifecyclePolicy.

#[cfg(test)]
mod tests;
mod yaml;

use std::path::PathBuf;

use anyhow::{Context, ensure};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;
use serde_saphyr::DoubleQuoted;

use super::pool::PoolArgs;
use super::{input, output};
use crate::api::LocalRef;
use crate::api::policy::PolicySpec;
use crate::core::lifecycle::Policy;
use crate::core::lifecycle::native::{convert, manifest, name_for, tree};
use crate::store::BucketConfig;

/// `kubectl apply` keeps a copy of the resource in an annotation, which can be this large.
const MAX_ANNOTATION_BYTES: usize = 256 << 10;

#[derive(clap::Args)]
pub struct Args {
    /// S3 XML, or the JSON or YAML of the AWS CLI or mc, up to 4 MiB; `-` is standard input
    #[arg(default_value = "-")]
    file: PathBuf,
    /// Read the configuration from the bucket itself
    #[arg(long, conflicts_with = "file")]
    live: bool,
    /// The StoragePool that holds the bucket
    #[arg(long)]
    pool: String,
    /// The bucket that the policy is for
    #[arg(long)]
    bucket: String,
    /// The policy's name [default: the bucket's]
    #[arg(long)]
    name: Option<String>,
    /// How to print the policy
    #[arg(short, long, value_enum, value_name = "FORMAT", default_value_t = Format::Yaml)]
    output: Format,
    #[command(flatten)]
    access: PoolArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Yaml,
    Json,
}

pub async fn run(args: &Args) -> anyhow::Result<()> {
    let (source, text) = if args.live {
        let store = args.access.store(None, &args.pool).await?;
        let source = format!("bucket {}", args.bucket);
        let text = store.bucket_config(&args.bucket, BucketConfig::Lifecycle).await.context(source.clone())?;
        let text = text.with_context(|| format!("{source} has no lifecycle configuration"))?;
        (source, text)
    } else {
        (input::name(&args.file), input::read(&args.file)?)
    };
    let imported = parse(&text).and_then(|root| convert::convert(root, Timestamp::now()));
    let imported = imported.with_context(|| source.clone())?;
    imported.warnings.iter().for_each(output::warn);
    ensure!(!imported.rules.is_empty(), "{source}: none of its rules expires anything");

    let pool_ref = LocalRef { name: args.pool.clone() };
    let spec = PolicySpec { pool_ref, bucket: args.bucket.clone(), rules: imported.rules, ..PolicySpec::default() };
    Policy::compile(&spec)?;
    let name = args.name.clone().unwrap_or_else(|| name_for(&args.bucket));
    let manifest = manifest(&name, args.access.cluster.namespace.as_deref(), &spec);
    if args.live {
        output::warn("the store goes on enforcing its own configuration until you remove it");
    }
    if manifest.to_string().len() > MAX_ANNOTATION_BYTES {
        output::warn("a policy of this size needs `kubectl apply --server-side`");
    }
    match args.output {
        Format::Yaml => output::print(&to_yaml(&manifest)?),
        Format::Json => output::print(&output::to_json(&manifest)?),
    }
}

pub fn to_yaml(manifest: &Value) -> anyhow::Result<String> {
    Ok(output::escape_in_quotes(&serde_saphyr::to_string(&Cautious(manifest))?))
}

/// Quotes all text but plain words. YAML readers differ on what else is a number, a date or a merge key.
struct Cautious<'a>(&'a Value);

impl Serialize for Cautious<'_> {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::String(text) => Text(text).serialize(out),
            Value::Array(items) => out.collect_seq(items.iter().map(Cautious)),
            Value::Object(fields) => out.collect_map(fields.iter().map(|(name, value)| (Text(name), Cautious(value)))),
            other => other.serialize(out),
        }
    }
}

struct Text<'a>(&'a str);

impl Serialize for Text<'_> {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let is_word = self.0.starts_with(|char: char| char.is_ascii_alphabetic())
            && self.0.chars().all(|char| char.is_ascii_alphanumeric() || "/._-".contains(char));
        if is_word { self.0.serialize(out) } else { DoubleQuoted(self.0).serialize(out) }
    }
}

/// The root, or each item if the root is a list.
fn parse(text: &str) -> anyhow::Result<Vec<tree::Node>> {
    let nodes = match text.trim_start().chars().next() {
        Some('<') => vec![tree::xml(text)?],
        Some('{' | '[' | '/') => tree::json(text)?,
        _ => yaml::parse(text)?,
    };
    ensure!(
        nodes.iter().all(|node| node.text.is_none() || !node.children.is_empty() || !node.name.is_empty()),
        "it is not a configuration in XML, JSON or YAML; give the output of `aws s3api \
         get-bucket-lifecycle-configuration --output json` or of `mc ilm rule export`"
    );
    Ok(nodes)
}
