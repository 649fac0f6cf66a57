//! Reads and writes the claim tags, which say what move a pair of buckets is in and how far it has come.

use std::time::Duration;

use jiff::SignedDuration;
use sha2::{Digest, Sha256};
use tokio::time::Instant;
use tracing::info;

use super::{Job, Stop, Task};
use crate::api::decommission::{BucketStatus, FindingName};
use crate::api::reason::Reason;
use crate::core::history::Tags;
use crate::core::migration::claim::{
    CLAIM_TAG, CUTOVER_TAG, Claim, DAMAGED_TAG, Side, State, VERIFIED_TAG, cutover_time,
};
use crate::core::migration::verified::CutoverRecord;
use crate::engine::FenceError;
use crate::engine::executor::tags_or_none;
use crate::store::{self, ErrorKind, Store};

/// One bucket's claim tag as found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Tag {
    Absent,
    /// The store has no bucket tags.
    Unsupported,
    Held(Claim),
    Unknown(String),
}

impl Tag {
    /// A bucket that does not exist may seem to have no tag.
    pub async fn read(store: &dyn Store, bucket: &str) -> store::Result<Self> {
        Self::among(&store.existing_bucket_tags(bucket).await)
    }

    fn among(read: &store::Result<Tags>) -> store::Result<Self> {
        match read {
            Ok(tags) => Ok(match Claim::read(tags) {
                Ok(claim) => claim.map_or(Self::Absent, Self::Held),
                Err(_) => Self::Unknown(tags.get(CLAIM_TAG).cloned().unwrap_or_default()),
            }),
            Err(error) if error.kind == ErrorKind::NotImplemented => Ok(Self::Unsupported),
            Err(error) => Err(error.clone()),
        }
    }

    /// How far the move `id` has come, if this is its tag for `side`.
    pub fn state_in(&self, id: &str, side: Side) -> Option<State> {
        match self {
            Self::Held(claim) if claim.id == id && claim.side == side => Some(claim.state),
            _ => None,
        }
    }

    fn is_free(&self) -> bool {
        matches!(self, Self::Absent | Self::Unsupported | Self::Held(Claim { state: State::Done, .. }))
    }

    fn text(&self) -> String {
        match self {
            Self::Absent | Self::Unsupported => "missing".into(),
            Self::Held(claim) => format!("\"{claim}\""),
            Self::Unknown(text) => format!("{text:?}"),
        }
    }
}

/// What the two tags and the status say together.
#[derive(Debug, PartialEq, Eq)]
pub enum Standing {
    /// The move has not begun; it would have this id.
    Unclaimed(String),
    Claimed(String, State),
    /// A tag that the move wrote is missing or has gone back. Writing it again takes nothing from another move.
    Lost(String, State),
    /// A tag belongs to another move.
    Taken,
    /// The move had come to rest, and another has had one of its buckets since.
    Succeeded,
}

/// Tags have no conditional write, so whatever lands between their read and their write is lost.
const MAX_TAG_AGE: Duration = Duration::from_millis(50);
const SIDES: [Side; 2] = [Side::Source, Side::Target];

fn standing(tags: &[Tag; 2], recorded: Option<&Claim>, own_id: &str) -> Standing {
    let states = |id: &str| [0, 1].map(|index| tags[index].state_in(id, SIDES[index]));
    let tagged = |id: &str| (0..2).all(|index| states(id)[index].is_some() || tags[index] == Tag::Unsupported);
    let available = |id: &str| (0..2).all(|index| states(id)[index].is_some() || tags[index].is_free());
    let furthest = |id: &str| states(id).into_iter().flatten().max();
    if let Some(Claim { id, state, .. }) = recorded {
        if *state == State::Done && tags.iter().any(|tag| matches!(tag, Tag::Held(claim) if claim.id != *id)) {
            return Standing::Succeeded;
        }
        let intact = tagged(id) && states(id).into_iter().flatten().all(|found| found >= *state);
        let state = furthest(id).unwrap_or(*state).max(*state);
        return match (intact, available(id)) {
            (true, _) => Standing::Claimed(id.clone(), state),
            (false, true) => Standing::Lost(id.clone(), state),
            (false, false) => Standing::Taken,
        };
    }
    // One tag does not show which bucket was the other half of its move.
    let is_ours = |id: &str| tagged(id) && (id == own_id || !tags.contains(&Tag::Unsupported));
    let adopted = tags.iter().find_map(|tag| match tag {
        Tag::Held(claim) if is_ours(&claim.id) => Some(Standing::Claimed(claim.id.clone(), furthest(&claim.id)?)),
        _ => None,
    });
    match (adopted, furthest(own_id)) {
        (Some(adopted), _) => adopted,
        _ if !available(own_id) => Standing::Taken,
        (None, Some(state @ (State::CutOver | State::Done))) => Standing::Lost(own_id.to_owned(), state),
        (None, _) => Standing::Unclaimed(own_id.to_owned()),
    }
}

pub fn is_about_to_cut_over(status: &BucketStatus) -> bool {
    status.cutover_time.is_some() && recorded_state(status) == Some(State::Copying)
}

/// How far the status says that the tags have come.
pub fn recorded_state(status: &BucketStatus) -> Option<State> {
    status.claim.as_deref().and_then(Claim::parse).map(|claim| claim.state)
}

/// The only writer of a move's claim: in both tags, and in status.
pub struct Claimant<'a> {
    /// The source's store and bucket, and the target's.
    sides: [(&'a dyn Store, &'a str); 2],
    task: &'a Task,
}

impl<'a> Claimant<'a> {
    pub fn new(task: &'a Task) -> Self {
        let Job { source, target, status, .. } = &task.job;
        Self { sides: [(source.as_ref(), &status.name), (target.as_ref(), &status.target_name)], task }
    }

    pub fn standing(&self, tags: &[Tag; 2], routed: Option<&str>) -> Standing {
        let recorded = self.task.tracker.read(|status| status.claim.as_deref().and_then(Claim::parse));
        let (uid, source) = (&self.task.context.subject.uid, &self.task.job.status.name);
        // As random as the resource's uid, and the same after a crash between the two tags.
        let own_id = self.task.id_prefix().to_owned() + &hex::encode(&Sha256::digest(format!("{uid}/{source}"))[..8]);
        match standing(tags, recorded.as_ref(), routed.unwrap_or(&own_id)) {
            Standing::Unclaimed(id) | Standing::Claimed(id, _) | Standing::Lost(id, _)
                if !self.task.may_take_over(&id) =>
            {
                Standing::Taken
            }
            standing => standing,
        }
    }

    pub fn describe_tags(&self, tags: &[Tag; 2]) -> String {
        let [(from, source), (to, target)] = self.sides;
        let [on_source, on_target] = tags.each_ref().map(Tag::text);
        let (from, to) = (from.name(), to.name());
        format!("The tag {CLAIM_TAG} is {on_source} on {from}/{source} and {on_target} on {to}/{target}.")
    }

    pub fn taken(&self, tags: &[Tag; 2]) -> Stop {
        let advice = "A bucket is in one unfinished move at a time. Finish the other move or, if it was given up, clear its tags with `sluice release`. \
                      A tag that begins with cli- is that of `sluice move`, and any other an operator's; neither takes over from the other.";
        Stop::stalled(Reason::BucketInAnotherMove, format!("{} {advice}", self.describe_tags(tags)))
    }

    pub fn same_bucket(&self) -> Stop {
        let [(from, source), (to, target)] = self.sides;
        let message = format!("{}/{source} and {}/{target} are one bucket under two names.", from.name(), to.name());
        Stop::refused(Reason::SameBucket, message)
    }

    /// Claims both buckets for a new move, or neither.
    pub async fn claim(&self, id: &str) -> Result<(), Stop> {
        let [(from, source), (to, target)] = self.sides;
        self.write_tag(Side::Source, self.give_way_and_read(from, source).await?, id, State::Copying).await?;
        // That process writes its heartbeat and then reads the tags, so one of the two sees the other.
        let on_target = match self.give_way_and_read(to, target).await {
            Ok(read) => read,
            Err(stop) => {
                release(from, source, Some(id)).await.or_else(|error| match error.kind {
                    ErrorKind::NotImplemented => Ok(None),
                    _ => Err(error),
                })?;
                return Err(stop);
            }
        };
        let seen = Tag::among(&on_target)?;
        if seen.state_in(id, Side::Source).is_some() {
            release(from, source, Some(id)).await?;
            return Err(self.same_bucket());
        }
        if !seen.is_free() && seen.state_in(id, Side::Target).is_none() {
            release(from, source, Some(id)).await?;
            return Err(self.taken(&[Tag::Absent, seen]));
        }
        self.write_tag(Side::Target, on_target, id, State::Copying).await?;
        self.record_claim(id, State::Copying).await
    }

    /// The bucket's tags are read meanwhile. They are to be written over, so if the wait has aged them they are read again.
    async fn give_way_and_read(&self, store: &dyn Store, bucket: &str) -> Result<store::Result<Tags>, Stop> {
        let began = Instant::now();
        let reading = async { (store.existing_bucket_tags(bucket).await, began.elapsed()) };
        let (is_free, (read, took)) = tokio::join!(biased; self.give_way(), reading);
        is_free?;
        let is_fresh = began.elapsed() - took <= took.min(MAX_TAG_AGE);
        Ok(if is_fresh { read } else { store.existing_bucket_tags(bucket).await })
    }

    /// For an operator: fails while a `sluice move` has the source bucket.
    async fn give_way(&self) -> Result<(), Stop> {
        let (Task { job, .. }, [(from, source), _]) = (self.task, self.sides);
        let Some(gateways) = job.gateways.as_ref().filter(|_| self.task.id_prefix().is_empty()) else { return Ok(()) };
        let heartbeats = match gateways.books[0].heartbeats(&[source.to_owned()]).await {
            // The tags alone then keep the two apart.
            Err(error) if !error.is_transient() => Vec::new(),
            read => read?,
        };
        for heartbeat in heartbeats {
            if heartbeat.is_live(from.now(source).await?) {
                let message = format!("`sluice move` is running on this bucket, as {:?}.", heartbeat.name);
                return Err(Stop::stalled(Reason::BucketInAnotherMove, message));
            }
        }
        Ok(())
    }

    /// Brings both tags to `state`, and then the status, which must never be ahead of them.
    pub async fn advance(&self, id: &str, state: State) -> Result<(), Stop> {
        for ((store, bucket), side) in self.sides.into_iter().zip(SIDES) {
            self.write_tag(side, store.bucket_tags(bucket).await, id, state).await?;
        }
        self.record_claim(id, state).await
    }

    /// After a gateway has switched the clients back. The status goes first, since it must never be ahead of the tags.
    pub async fn take_back(&self, id: &str) -> Result<(), Stop> {
        self.record_claim(id, State::Copying).await?;
        self.task.tracker.quiet().await?;
        for ((store, bucket), side) in self.sides.into_iter().zip(SIDES) {
            let mut tags = tags_or_none(store, bucket).await?;
            let claim = |state| Claim { id: id.to_owned(), side, state }.to_string();
            if tags.get(CLAIM_TAG) == Some(&claim(State::CutOver)) {
                tags.insert(CLAIM_TAG.to_owned(), claim(State::Copying));
                tags.remove(VERIFIED_TAG);
                self.task.tracker.wrote(store.put_bucket_tags(bucket, &tags).await)?;
            }
        }
        Ok(())
    }

    async fn record_claim(&self, id: &str, state: State) -> Result<(), Stop> {
        let claim = Some(Claim { id: id.to_owned(), side: Side::Source, state }.to_string());
        if self.task.tracker.read(|status| status.claim != claim) {
            self.task.tracker.update(|status| status.claim = claim);
            self.task.tracker.save().await?;
            info!(id, ?state, "claim written");
        }
        Ok(())
    }

    /// `read` is that side's tags, just now. It never takes the tag from another unfinished move, and never sets it back.
    async fn write_tag(&self, side: Side, read: store::Result<Tags>, id: &str, state: State) -> Result<(), Stop> {
        let (store, bucket) = self.sides[usize::from(side == Side::Target)];
        let may_lack_tags = self.task.accepts(FindingName::NoBucketTags);
        let mut tags = match read {
            Err(error) if error.kind == ErrorKind::NotImplemented && may_lack_tags => return Ok(()),
            tags => tags?,
        };
        let seen = tags.get(CLAIM_TAG).cloned();
        match Claim::read(&tags) {
            Ok(Some(found)) if found.id == id && found.side == side && found.state >= state => return Ok(()),
            Ok(Some(found)) if (found.id == id && found.side == side) || found.state == State::Done => {}
            Ok(None) => {}
            _ => return Err(FenceError::Changed.into()),
        }
        // An earlier tag that landed after this one would set the claim back.
        if !self.task.tracker.is_quiet() {
            self.task.tracker.quiet().await?;
            tags = store.bucket_tags(bucket).await?;
            if tags.get(CLAIM_TAG) != seen.as_ref() {
                return Err(FenceError::Changed.into());
            }
        }
        tags.insert(CLAIM_TAG.to_owned(), Claim { id: id.to_owned(), side, state }.to_string());
        if state == State::Copying {
            tags.retain(|name, _| name != VERIFIED_TAG && name != DAMAGED_TAG);
        }
        let mut with_record = tags.clone();
        with_record.extend(self.cutover_record(side).await?.filter(|_| state > State::Copying));
        let mut written = store.put_bucket_tags(bucket, &with_record).await;
        // A bucket can have only so many tags, and status has the record too.
        if with_record != tags && written.as_ref().is_err_and(|error| error.kind == ErrorKind::Rejected) {
            written = store.put_bucket_tags(bucket, &tags).await;
        }
        self.task.context.common.in_doubt.heed(&written);
        Ok(written?)
    }

    /// The tag that a side gets with its claim once Cutover has finished.
    async fn cutover_record(&self, side: Side) -> store::Result<Option<(String, String)>> {
        let (verified, time) = self.task.tracker.read(|status| (status.verified.clone(), status.cutover_time));
        if side == Side::Source || time.is_none() {
            return Ok(verified.filter(|_| side == Side::Source).map(|text| (VERIFIED_TAG.to_owned(), text)));
        }
        let [(from, source), (to, _)] = self.sides;
        // The copies have their true ages already, unless the source's were in stamps too.
        if to.capabilities().keeps_identity && cutover_time(&tags_or_none(from, source).await?).is_none() {
            return Ok(None);
        }
        Ok(time.map(|time| (CUTOVER_TAG.to_owned(), time.to_string())))
    }

    /// Takes what Cutover recorded from the tags into a status that is from before it, or that is new.
    pub async fn adopt_cutover_record(&self) -> store::Result<()> {
        let [(from, source), (to, target)] = self.sides;
        let verified = tags_or_none(from, source).await?.remove(VERIFIED_TAG);
        // Where copies keep their times, none is much newer than the newest entry that was verified.
        let newest = verified.as_deref().and_then(CutoverRecord::parse).filter(|_| to.capabilities().keeps_identity);
        let newest = newest.and_then(|verified| verified.newest().checked_add(SignedDuration::from_secs(1)).ok());
        let tags = tags_or_none(to, target).await?;
        let time = match Claim::read(&tags) {
            // Clients have not been sent to the target yet.
            Ok(Some(Claim { state: State::Copying, .. })) => Some(to.now(target).await?),
            _ => cutover_time(&tags).or(newest),
        };
        self.task.tracker.update(|status| {
            if verified.is_some() && verified != status.verified {
                (status.verified, status.cutover_time, status.carried_edits) = (verified, time, Vec::new());
            }
        });
        Ok(())
    }
}

/// Clears a bucket's claim tag and keeps its other tags; given a move's id, only if the tag is that move's.
/// Returns what the tag held.
pub async fn release(store: &dyn Store, bucket: &str, id: Option<&str>) -> store::Result<Option<String>> {
    let mut tags = store.bucket_tags(bucket).await?;
    let held =
        tags.remove(CLAIM_TAG).filter(|tag| id.is_none_or(|id| Claim::parse(tag).is_some_and(|claim| claim.id == id)));
    if held.is_some() {
        tags.retain(|name, _| name != VERIFIED_TAG && name != DAMAGED_TAG);
        store.put_bucket_tags(bucket, &tags).await?;
    }
    Ok(held)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stand(source: &str, target: &str, recorded: &str) -> Standing {
        let tag = |text: &str| match text {
            "" => Tag::Absent,
            "unsupported" => Tag::Unsupported,
            _ => Claim::parse(text).map_or(Tag::Unknown(text.into()), Tag::Held),
        };
        standing(&[tag(source), tag(target)], Claim::parse(recorded).as_ref(), "own")
    }

    #[test]
    fn a_new_resource_claims_free_buckets_and_adopts_its_pair() {
        let unclaimed = || Standing::Unclaimed("own".into());
        for (source, target, expected) in [
            ("", "", unclaimed()),
            ("own:source:copying", "", unclaimed()),
            ("x:target:done", "x:source:done", unclaimed()),
            ("x:source:done", "y:target:done", unclaimed()),
            ("x:source:cutover", "x:target:copying", Standing::Claimed("x".into(), State::CutOver)),
            ("x:source:done", "x:target:done", Standing::Claimed("x".into(), State::Done)),
            ("unsupported", "own:target:cutover", Standing::Claimed("own".into(), State::CutOver)),
            ("unsupported", "x:target:cutover", Standing::Taken),
            ("x:source:cutover", "unsupported", Standing::Taken),
            ("x:source:done", "unsupported", unclaimed()),
            ("own:source:cutover", "", Standing::Lost("own".into(), State::CutOver)),
            ("x:source:copying", "", Standing::Taken),
            ("x:target:copying", "x:source:copying", Standing::Taken),
            ("", "nonsense", Standing::Taken),
        ] {
            assert_eq!(stand(source, target, ""), expected, "{source} {target}");
        }
    }

    #[test]
    fn a_running_move_follows_its_tags_forward_and_never_back() {
        for (source, target, recorded, expected) in [
            ("x:source:cutover", "x:target:cutover", "x:source:copying", Standing::Claimed("x".into(), State::CutOver)),
            ("x:source:copying", "x:target:copying", "x:source:cutover", Standing::Lost("x".into(), State::CutOver)),
            ("x:source:cutover", "", "x:source:copying", Standing::Lost("x".into(), State::CutOver)),
            ("x:source:copying", "y:target:copying", "x:source:copying", Standing::Taken),
            ("y:target:copying", "y:source:copying", "x:source:done", Standing::Succeeded),
            ("y:target:done", "y:source:done", "x:source:done", Standing::Succeeded),
            ("unsupported", "unsupported", "x:source:cutover", Standing::Claimed("x".into(), State::CutOver)),
        ] {
            assert_eq!(stand(source, target, recorded), expected, "{source} {target} {recorded}");
        }
    }
}
