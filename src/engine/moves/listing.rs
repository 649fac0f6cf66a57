//! Finds the buckets of a move that takes all of them.

use std::collections::BTreeMap;

use super::summary::some_of;
use crate::core::migration::claim::{Claim, Side, State as ClaimState};
use crate::store::{self, Store};

/// The source pool's buckets.
#[derive(Default)]
pub struct Listing {
    pub names: Vec<String>,
    /// Those that are late even in a first listing.
    pub held_back: Vec<String>,
    /// The account's buckets that the pool does not reach, by region.
    pub elsewhere: BTreeMap<String, Vec<String>>,
}

impl Listing {
    pub async fn of(source: &dyn Store, is_first_for_cutover: bool) -> store::Result<Self> {
        let (names, elsewhere) = source.buckets_by_region().await?;
        let held_back = if is_first_for_cutover { held_back(source, &names).await? } else { Vec::new() };
        Ok(Self { names, held_back, elsewhere })
    }

    /// A sentence for each region that is left out.
    pub fn left_out(&self) -> String {
        let sentence = |(region, names): (&String, &Vec<String>)| {
            let names: Vec<_> = names.iter().map(String::as_str).collect();
            format!(" Left out, since the pool does not reach {region}: {}.", some_of(&names))
        };
        self.elsewhere.iter().map(sentence).collect()
    }
}

/// For a move that was made anew or restored, and has lost its status: the buckets that it had left in Copy when
/// others were cut over. They may have been waiting to be accepted.
async fn held_back(source: &dyn Store, names: &[String]) -> store::Result<Vec<String>> {
    let (mut copying, mut any_cut_over) = (Vec::new(), false);
    for name in names {
        let tags = match source.bucket_tags(name).await {
            Err(error) if error.is_transient() => return Err(error),
            tags => tags.unwrap_or_default(),
        };
        match Claim::read(&tags).ok().flatten().filter(|claim| claim.side == Side::Source) {
            Some(claim) if claim.state == ClaimState::Copying => copying.push(name.clone()),
            Some(_) => any_cut_over = true,
            None => {}
        }
    }
    Ok(if any_cut_over { copying } else { Vec::new() })
}
