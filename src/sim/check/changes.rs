//! Takes each change that Sluice makes to a bucket, and finds what allowed it: promises 1, 2, 3 and 7.

use std::time::Duration;

use tokio::time::Instant;

use super::cluster::is_held_by_guard;
use super::ending::is_hidden;
use super::oracle::{Deed, Key};
use super::reads::{self, read};
use super::undeletes::{self, Overtaken};
use super::{Cause, Checker, Moment, Promise, Request, Role, Violation};
use super::{body_of, has_cut_over, name, number, same, shape};
use crate::api::Flavor;
use crate::core::history::Versioning;
use crate::core::lifecycle::is_shield;
use crate::core::migration::claim::CLAIM_TAG;
use crate::core::migration::drain::TICK;
use crate::core::migration::stamp::STAMP_NAME;
use crate::sim::rules::{Kind, Policy, Rule, Unit};
use crate::sim::world::{BUCKET, Side, World, note};
use crate::store::memory::{Effect, Mutation, Stored};

/// How old the listing may be that ranks the newest objects, stalls and pauses included.
const RANKING_AGE: Duration = Duration::from_secs(120);
const UNGUARDED: &str = "window: a write races a copy that takes no condition";
const BACKDATED: &str = "window: a backdated write lands under an entry that is being written or removed";
const NO_TRACE: &str = "window: a client's removal by id has left no trace on either pool";
const HIDDEN: &str = "window: a copy to a key that MinIO does not list";

pub fn on_mutation(world: &World, side: Side, mutation: &Mutation) {
    let Mutation { actor, key, effect, stored, .. } = mutation;
    let (by_client, cut_over) = (&**actor == "client", has_cut_over(world));
    let checker = &mut *world.checker.lock();
    checker.remember(world, side, key, by_client);
    note!(world, "{actor}: {effect:?} {} -> {}/{key} {}", name(stored), side.pool(), shape(checker.entries(side, key)));
    // MinIO and SeaweedFS keep one version of a folder.
    if key.ends_with('/') && stored.entry.is_marker() {
        checker.befall(key, Cause::OddKey);
    }
    let expires = |checker: &Checker| side == Side::Source || checker.actors[&**actor].order.role == Role::Policy;
    let verdict = if by_client {
        by_a_client(checker, side, mutation, cut_over)
    } else if expires(checker) && is_shield(&stored.entry) {
        return undeletes::on_shield(world, checker, side, mutation);
    } else if expires(checker) && *effect == Effect::Added && !stored.entry.is_marker() {
        undeletes::on_put_back(world, checker, side, mutation)
    } else {
        judge(world, checker, side, mutation, cut_over)
    };
    if let Err(violation) = verdict {
        world.fail(violation);
    }
}

fn by_a_client(checker: &mut Checker, side: Side, mutation: &Mutation, cut_over: bool) -> Result<(), Violation> {
    let Mutation { key, effect, stored, .. } = mutation;
    let version = number(stored).map(|written| (key.clone(), written));
    reads::on_clients_change(checker, side, mutation);
    if *effect == Effect::Added && checker.backdating {
        checker.backdated.push(stored.clone());
    }
    match (side, effect) {
        // A mirror tool's object is one more copy of the source's.
        (Side::Target, Effect::Added) if !cut_over && !checker.has(key, Cause::Intruder) => {
            checker.mirrored.push(stored.clone())
        }
        (Side::Target, Effect::Added) => checker.theirs.push(stored.clone()),
        (Side::Source, Effect::Added) if cut_over => checker.strays.push(stored.clone()),
        (Side::Target, Effect::Removed) if checker.person_acts => {
            let written_since = |step| position(&checker.since(side, key, step)[0].entries, stored).is_none();
            if checker.cutover.is_some_and(written_since) && position(&checker.theirs, stored).is_some() {
                let what = format!("a blocker's advice deletes {} of {key}, which a client wrote", name(stored));
                return Err(Promise::ReadsDoNotChange.broken(what));
            }
            checker.deleted.extend(version);
        }
        (_, Effect::Removed) => {
            checker.discarded.extend(version.clone().filter(|_| cut_over && side == Side::Target));
            checker.deleted.extend(version);
        }
        _ => {}
    }
    Ok(())
}

/// A change by Sluice, with one of the requests that can have made it.
struct Change<'a> {
    world: &'a World,
    checker: &'a Checker,
    side: Side,
    mutation: &'a Mutation,
    request: &'a Request,
    /// The key's states from the sender's last listing up to just before the change.
    before: &'a [Moment],
    after: &'a [Stored],
}

/// What allowed a change.
enum Warrant {
    /// With the entries that the rule takes together.
    Rule(Vec<Stored>),
    /// A rule took a version that a client restored while the delete was on its way. It must be put back.
    Overtook,
    Copy,
    /// It did harm, in a window that docs/design/simulation.md names.
    Window(&'static str),
}

fn judge(world: &World, checker: &mut Checker, side: Side, mutation: &Mutation, cut: bool) -> Result<(), Violation> {
    let Mutation { key, effect, stored, .. } = mutation;
    let actor = &checker.actors[&*mutation.actor];
    let role = actor.order.role;
    let sent = actor.sent.iter().filter(|(until, on, at, _)| *until >= Instant::now() && (*on, at) == (side, key));
    let verdicts = sent.map(|(.., request)| {
        let (now, before) = checker.since(side, key, request.listed[side as usize]).split_last().unwrap();
        let change = Change { world, checker, side, mutation, request, before, after: &now.entries };
        match (role, side) {
            (Role::Move, Side::Target) => change.on_target(cut),
            (Role::Move, Side::Source) if request.after_cutover && *effect == Effect::Removed => change.by_drain(),
            _ => change.by_rule(),
        }
    });
    let verdict = verdicts.reduce(|one, other| one.or(other));
    let warrant = verdict.unwrap_or_else(|| Err(Promise::StepsCanBeRepeated.broken("a change that nobody sent")))?;

    let (removed, by_rule) = (*effect == Effect::Removed, matches!(warrant, Warrant::Rule(..) | Warrant::Overtook));
    let now = &checker.since(side, key, u64::MAX)[0];
    // A write that takes the null slot is one act.
    let replaced = removed && stored.entry.is_null() && (now.versioning == Versioning::Suspended || !by_rule);
    let rewritten = side == Side::Target && position(&now.entries, stored).is_some();
    if (removed && !replaced && !rewritten) || (by_rule && *effect == Effect::Added) {
        let actor = checker.actors.get_mut(&*mutation.actor).unwrap();
        *actor.unaudited.entry(key.clone()).or_default() += 1;
        let intended = actor.intended.entry(key.clone()).or_default();
        *intended -= 1;
        if *intended < 0 {
            let what = format!("{} changes {}/{key} with no intent line", mutation.actor, side.pool());
            return Err(Promise::NothingIsDropped.broken(what));
        }
    }
    let version = number(stored).map(|written| (key.clone(), written));
    let was_read = checker.since(side, key, 0).iter().rev().nth(1).and_then(|moment| read(&moment.entries));
    let changes_read = side == checker.clients_side() && was_read != read(checker.entries(side, key));
    if changes_read && *effect != Effect::Edited && !matches!(warrant, Warrant::Overtook) {
        checker.accept_read(key, (role, side) == (Role::Move, Side::Target));
    }
    if (role, side, *effect) == (Role::Move, Side::Target, Effect::Added) {
        let mut held = checker.since(Side::Source, key, 0).iter().flat_map(|moment| &moment.entries);
        let is_stamped = stored.entry.attributes.as_ref().is_some_and(|it| it.metadata.contains_key(STAMP_NAME));
        // MinIO takes each copy's time from the move.
        let is_dated_by_stamp = is_stamped && !cut && world.flavor(side) != Flavor::MinIO;
        let origin = held.find(|it| is_dated_by_stamp && number(it) == number(stored));
        let time = origin.map(|it| it.entry.time + Duration::from_secs(it.entry.whole_seconds.into()));
        checker.origins.extend(time.map(|time| (stored.clone(), time)));
    }
    match warrant {
        Warrant::Rule(together) => {
            // A rule's marker can take the place of one that a client has put there in that instant.
            if world.scenario.archives() && removed && !(replaced && stored.entry.is_marker()) {
                super::safekeeping::was_kept(world, key, stored)?;
            }
            world.count(if removed { "entries expired" } else { "markers added by a rule" });
            checker.condemned.extend(together);
            if cut && side == Side::Source && !removed {
                let hidden = checker.entries(side, key).iter().rev().find_map(number);
                checker.hidden_late.insert(key.clone(), (hidden, checker.actors[&*mutation.actor].fenced.1.clone()));
                // Once the newer objects are drained, nothing shows that they made this one due.
                let ranks = |rule: &Rule| rule.kind.ranks_objects();
                if checker.actors[&*mutation.actor].fenced.1.iter().any(|(_, policy)| policy.acting().any(ranks)) {
                    checker.befall(key, Cause::Straggler);
                }
            }
            checker.discarded.extend(version.clone().filter(|_| cut && side == Side::Target));
            checker.deleted.extend(version);
        }
        Warrant::Overtook => {
            world.count("undeletes overtaken");
            let lost = |(key, number)| Overtaken { key, number, at: Instant::now(), reported: false };
            checker.overtaken.extend(version.clone().map(lost));
            checker.deleted.extend(version);
        }
        Warrant::Copy if side == Side::Source => world.count("entries drained"),
        Warrant::Copy if *effect == Effect::Added => world.count("entries copied"),
        // A straggler's overwrite, carried to an unversioned target, overwrites there too.
        Warrant::Copy if removed && cut => {
            let overwritten = stored.entry.is_null() && checker.entries(side, key).iter().any(|it| it.entry.is_null());
            checker.discarded.extend(version.clone().filter(|_| overwritten));
            checker.deleted.extend(version);
        }
        Warrant::Copy => {}
        Warrant::Window(window) => {
            note!(world, "{window}");
            world.count(window);
            checker.deleted.extend(version.filter(|_| removed));
            checker.befall(key, Cause::Window);
            return Ok(());
        }
    }
    // A write that took the place of an expired one in the instant of its removal has no record of its own.
    let was_seen = checker.actors[&*mutation.actor].sent.iter().any(|(_, on, at, request)| {
        let listed = || &checker.since(side, key, request.listed[side as usize])[0].entries;
        (*on, at) == (side, key) && position(listed(), stored).is_some()
    });
    if removed && (role, side) == (Role::Move, Side::Source) && (was_seen || !by_rule || !stored.entry.is_null()) {
        checker.taken.push((key.clone(), stored.clone(), by_rule));
    }
    Ok(())
}

fn position(entries: &[Stored], entry: &Stored) -> Option<usize> {
    entries.iter().position(|stored| same(stored, entry))
}

impl Change<'_> {
    fn entry(&self) -> &Stored {
        &self.mutation.stored
    }

    /// The history just before the change.
    fn was(&self) -> &[Stored] {
        self.before.last().map_or(&[], |moment| &moment.entries)
    }

    fn broken(&self, promise: Promise, what: &str) -> Violation {
        let Mutation { actor, key, effect, .. } = self.mutation;
        let was = shape(self.was());
        let (entry, pool, is) = (name(self.entry()), self.side.pool(), shape(self.after));
        promise.broken(format!("{what}: {actor} {effect:?} {entry} on {pool}/{key}, {was} -> {is}"))
    }

    /// Whether a client changed the key after Sluice's last look.
    fn was_raced(&self) -> bool {
        self.before.iter().skip(1).any(|moment| moment.by_client)
    }

    fn honours_conditions(&self) -> bool {
        matches!(self.world.flavor(self.side), Flavor::SeaweedFS | Flavor::Aws)
    }

    fn key<'k>(&'k self, name: &'k str, moment: &'k Moment) -> Key<'k> {
        Key {
            name,
            entries: &moment.entries,
            versioning: moment.versioning,
            now: self.mutation.time,
            origins: &self.checker.origins,
        }
    }

    /// A rule and state in which the deed that `deed_in` gives was due. Rules that take a whole history come first.
    fn find_rule(&self, deed_in: impl Fn(&Policy, &Moment) -> Option<Deed>) -> Option<(&Rule, &Moment)> {
        let whole = |rule: &Rule| matches!(rule.kind, Kind::AllVersions | Kind::UnderMarker);
        self.find_among(whole, &deed_in).or_else(|| self.find_among(|rule| !whole(rule), &deed_in))
    }

    fn find_among(
        &self,
        counts: impl Fn(&Rule) -> bool,
        deed_in: impl Fn(&Policy, &Moment) -> Option<Deed>,
    ) -> Option<(&Rule, &Moment)> {
        let order = &self.checker.actors[&*self.mutation.actor].order;
        let ours = |uid: &String| order.role == Role::Move || order.subject.uid == *uid;
        let mut policies = self.request.policies.iter().filter(|(uid, policy)| policy.side == self.side && ours(uid));
        let bucket = self.recent_states();
        policies.find_map(|(uid, policy)| {
            let rules = policy
                .acting()
                .filter(|rule| counts(rule) && !is_held_by_guard(self.world, self.checker, self.side, uid, rule));
            rules.flat_map(|rule| self.before.iter().map(move |moment| (rule, moment))).find(|(rule, moment)| {
                let key = self.key(&self.mutation.key, moment);
                deed_in(policy, moment).is_some_and(|deed| key.allows(policy, rule, deed, &bucket))
            })
        })
    }

    /// Every state that a key, this one included, has lately been in.
    fn recent_states(&self) -> Vec<Key<'_>> {
        let mut states = Vec::new();
        for ((_, name), moments) in self.checker.past.iter().filter(|((side, _), _)| *side == self.side) {
            let settled = moments.iter().rposition(|moment| moment.at.elapsed() > RANKING_AGE);
            states.extend(moments[settled.unwrap_or(0)..].iter().map(|moment| self.key(name, moment)));
            let unwritten = moments.first().filter(|_| settled.is_none());
            states.extend(unwritten.map(|first| Key { entries: &[], ..self.key(name, first) }));
        }
        states
    }

    fn by_rule(&self) -> Result<Warrant, Violation> {
        let (stored, entry) = (self.entry(), &self.entry().entry);
        let (found, careless) = match self.mutation.effect {
            Effect::Removed => {
                // A marker that is sent twice takes the first one's place in the null slot.
                let is_renewed = entry.is_marker()
                    && entry.is_null()
                    && self.after.last().is_none_or(|top| top.entry.is_marker() && top.entry.is_null());
                let found = (self.find_rule(|_, moment| position(&moment.entries, stored).map(Deed::Remove)))
                    .or_else(|| self.find_rule(|_, _| is_renewed.then_some(Deed::Hide)));
                let is_condemned = |entry: &Stored| position(&self.checker.condemned, entry).is_some();
                if found.is_none() && is_condemned(stored) && !self.after.iter().any(is_condemned) {
                    return Ok(Warrant::Rule(Vec::new()));
                }
                let slot = |moment: &Moment| moment.entries.iter().position(|stored| stored.entry.is_null());
                let marker_takes_slot = |moment: &Moment| entry.is_null() && moment.versioning == Versioning::Suspended;
                let careless = self.careless(|moment| slot(moment).filter(|_| entry.is_null()).map(Deed::Remove));
                (found, careless.or_else(|| self.careless(|moment| marker_takes_slot(moment).then_some(Deed::Hide))))
            }
            Effect::Added if entry.is_marker() => {
                let below = &self.after[..position(self.after, stored).unwrap_or(0)];
                let covers_nothing_new = |moment: &Moment| {
                    below.iter().all(|it| it.entry.is_marker() || position(&moment.entries, it).is_some())
                };
                let found = self.find_rule(|_, moment| covers_nothing_new(moment).then_some(Deed::Hide));
                let is_backdated = |it: &Stored| position(&self.checker.backdated, it).is_some();
                let covers_backdated = |moment: &Moment| {
                    below
                        .iter()
                        .all(|it| it.entry.is_marker() || is_backdated(it) || position(&moment.entries, it).is_some())
                };
                let undercut = self.find_rule(|_, moment| covers_backdated(moment).then_some(Deed::Hide));
                (found, undercut.map(|_| Warrant::Window(BACKDATED)).or_else(|| self.careless(|_| Some(Deed::Hide))))
            }
            _ => (None, None),
        };
        let Some((rule, moment)) = found else {
            return careless
                .or_else(|| self.was_retagged())
                .or_else(|| self.raced_a_ranking())
                .or_else(|| self.is_idle_marker())
                .ok_or_else(|| self.broken(Promise::OnlyWhatIsDue, "no rule allows it"));
        };
        match rule.kind {
            Kind::SizeLimit { .. } => self.world.count("changes by a size limit"),
            Kind::Thinning(Unit::Objects, _) => self.world.count("changes by thinning of objects"),
            Kind::Thinning(Unit::Versions, _) => self.world.count("changes by thinning of versions"),
            Kind::Thinning(Unit::Folders, _) => self.world.count("changes by thinning of folders"),
            _ => {}
        }
        let whole = matches!(rule.kind, Kind::AllVersions | Kind::UnderMarker);
        let together = moment.entries.iter().filter(|_| whole).cloned().collect();
        if !self.takes_a_restored_version() {
            return self.unless_it_uncovers(Warrant::Rule(together));
        }
        match (self.was_raced(), self.mutation.effect) {
            (true, Effect::Removed) if self.lay_deep() => Ok(Warrant::Window("window: a rollback of two versions")),
            (true, Effect::Removed) if self.shows_no_undelete() => {
                Ok(Warrant::Window("window: an undelete leaves no trace"))
            }
            (true, Effect::Removed) => Ok(Warrant::Overtook),
            (true, _) if !self.honours_conditions() => Ok(Warrant::Window("window: a marker hides a restored version")),
            _ => Err(self.broken(Promise::ReadsDoNotChange, "no rule expires what clients read")),
        }
    }

    /// The markers above an exposed version are judged with it, and go after the looks that its removal takes.
    fn is_idle_marker(&self) -> Option<Warrant> {
        let all = self.checker.since(self.side, &self.mutation.key, 0).split_last()?.1;
        let before = &all[all.iter().rposition(|moment| moment.at.elapsed() > RANKING_AGE).unwrap_or(0)..];
        let removal = |_: &Policy, moment: &Moment| position(&moment.entries, self.entry()).map(Deed::Remove);
        let is_idle = self.mutation.effect == Effect::Removed
            && self.entry().entry.is_marker()
            && read(self.was()) == read(self.after);
        (is_idle && Change { before, ..*self }.find_rule(removal).is_some()).then(|| Warrant::Rule(Vec::new()))
    }

    /// The newest objects are read after the last look, and that read can pass over this key.
    fn raced_a_ranking(&self) -> Option<Warrant> {
        let before = self.checker.since(self.side, &self.mutation.key, self.request.described).split_last()?.1;
        let ranks = |rule: &Rule| rule.kind.ranks_objects();
        let policies = self.request.policies.iter().filter(|(_, it)| it.acting().any(ranks)).cloned().collect();
        let request = &Request { policies, ..self.request.clone() };
        let slot = |moment: &Moment| moment.entries.iter().position(|stored| stored.entry.is_null());
        Change { before, request, ..*self }
            .careless(|moment| slot(moment).filter(|_| self.entry().entry.is_null()).map(Deed::Remove))
    }

    /// The last look reads no tags on a store that does not list them.
    fn was_retagged(&self) -> Option<Warrant> {
        let earlier = self.checker.since(self.side, &self.mutation.key, self.request.judged).split_last()?.1;
        let removal = |_: &Policy, moment: &Moment| {
            let at = position(&moment.entries, self.entry())?;
            let retagged = |then: &Stored| {
                position(self.was(), then).is_some_and(|now| self.was()[now].entry.attributes != then.entry.attributes)
            };
            moment.entries.iter().any(retagged).then_some(Deed::Remove(at))
        };
        let unlisted = (self.world.flavor(self.side) != Flavor::MinIO || self.world.scenario.replicates)
            && self.mutation.effect == Effect::Removed;
        let was_due = unlisted && Change { before: earlier, ..*self }.find_rule(removal).is_some();
        was_due.then_some(Warrant::Window("window: tags are edited after they were read"))
    }

    /// Whether the last look showed another version between this one and the current entry.
    fn lay_deep(&self) -> bool {
        let Some((_, noncurrent)) = self.before.first().and_then(|moment| moment.entries.split_last()) else {
            return false;
        };
        position(noncurrent, self.entry()).is_some_and(|at| noncurrent[at + 1..].iter().any(|it| !it.entry.is_marker()))
    }

    /// Whether the key has just the entries that the last look showed, but for this one. SeaweedFS brings a version back
    /// when any current entry is removed, be it one that was written a moment before.
    fn shows_no_undelete(&self) -> bool {
        let seen = self.before.first().map_or(&[][..], |moment| &moment.entries);
        self.world.flavor(self.side) == Flavor::SeaweedFS
            && seen.last().is_some_and(|top| self.after.last().is_some_and(|now| same(top, now)))
    }

    /// Whether the key no longer reads as clients were told, although that version was never due as the current one.
    fn takes_a_restored_version(&self) -> bool {
        let told = self.checker.told(&self.mutation.key);
        let as_current = |_: &Policy, moment: &Moment| match self.mutation.effect {
            _ if read(&moment.entries) != told => None,
            Effect::Removed if moment.versioning != Versioning::Suspended => {
                Some(Deed::Remove(moment.entries.len() - 1))
            }
            Effect::Removed if !self.entry().entry.is_null() => Some(Deed::Remove(moment.entries.len() - 1)),
            Effect::Removed => position(&moment.entries, self.entry()).map(Deed::Remove),
            _ => Some(Deed::Hide),
        };
        self.side == self.checker.clients_side()
            && told.is_some()
            && (read(self.was()) == told || number(self.entry()) == told)
            && read(self.after) != told
            && self.find_rule(as_current).is_none()
    }

    /// A delete that hit a racing write, where the store takes no condition and the policy accepts that.
    fn careless(&self, deed_in: impl Fn(&Moment) -> Option<Deed>) -> Option<Warrant> {
        let found = self.find_rule(|policy, moment| {
            let marker_in_slot = moment.entries.iter().any(|it| it.entry.is_null() && it.entry.is_marker());
            let backdates = self.world.flavor(self.side) == Flavor::MinIO && moment.versioning == Versioning::Enabled;
            let exposed = marker_in_slot || !(self.honours_conditions() || backdates);
            deed_in(moment).filter(|_| exposed && policy.allow_unconditional)
        });
        found.filter(|_| self.was_raced()).map(|_| Warrant::Window("window: allowUnconditionalDelete"))
    }

    fn unless_it_uncovers(&self, warrant: Warrant) -> Result<Warrant, Violation> {
        let uncovered = read(self.after).is_some()
            && self.mutation.effect == Effect::Removed
            && self.was().last().is_some_and(|top| same(top, self.entry()));
        let unseen = |top: &Stored| self.before.first().is_some_and(|moment| position(&moment.entries, top).is_none());
        match uncovered {
            false => Ok(warrant),
            true if self.after.last().is_some_and(unseen) => Ok(Warrant::Window(BACKDATED)),
            true => Err(self.broken(Promise::ReadsDoNotChange, "an old version resurfaces")),
        }
    }

    fn by_drain(&self) -> Result<Warrant, Violation> {
        let (entry, key) = (self.entry(), &self.mutation.key);
        let handed_over = self.checker.since(Side::Target, key, self.checker.cutover.unwrap_or_default());
        let was_resumed = self.checker.resumed.contains(key);
        let Some(written) = number(entry) else {
            let unheeded = position(&self.checker.strays, entry).is_some()
                && !was_resumed
                && handed_over.iter().all(|moment| read(&moment.entries).is_some());
            // On a Retained move, a rule had the same marker due when this one was written.
            let below = |moment: &Moment| {
                Some(Moment { entries: moment.entries[..position(&moment.entries, entry)?].to_vec(), ..*moment })
            };
            let before: Vec<_> = self.checker.since(Side::Source, key, 0).iter().filter_map(below).collect();
            let mutation = &Mutation { time: entry.entry.written_by() + TICK, ..self.mutation.clone() };
            let claim = self.world.store(Side::Source).tags_of(BUCKET).remove(CLAIM_TAG);
            let is_ruled = || {
                claim.as_ref().is_some_and(|tag| tag.ends_with("done"))
                    && Change { before: &before, mutation, ..*self }.find_rule(|_, _| Some(Deed::Hide)).is_some()
            };
            return match unheeded && !is_ruled() {
                true => Err(self.broken(Promise::NothingIsDropped, "a straggler's delete is dropped")),
                false => self.unless_it_uncovers(Warrant::Copy),
            };
        };
        let is_copy = |stored: &Stored| number(stored) == Some(written) && stored.body == body_of(key, written);
        let seen = self.checker.since(Side::Target, key, self.request.listed[Side::Target as usize]);
        let discarded = self.checker.discarded.contains(&(key.clone(), written));
        if discarded {
            self.world.count("entries drained whose copy a client had discarded");
        }
        if discarded || seen.iter().any(|moment| moment.entries.iter().any(is_copy)) {
            let tags = |moments: &[Moment]| -> Vec<_> {
                let held = moments.iter().flat_map(|moment| &moment.entries).filter(|it| number(it) == Some(written));
                held.filter_map(|it| Some(it.entry.attributes.as_ref()?.tags.clone())).collect()
            };
            let (ours, theirs) =
                (tags(self.checker.since(Side::Source, key, self.request.described)), tags(handed_over));
            if !discarded && !was_resumed && !ours.iter().any(|tags| theirs.contains(tags)) {
                let copied_with = tags(self.checker.since(Side::Target, key, 0)).into_iter().next();
                return match self.checker.edits_were_lost && ours.last() == copied_with.as_ref() {
                    true => Ok(Warrant::Window("window: a straggler restores the tags in a copy's stamp")),
                    false => Err(self.broken(Promise::NothingIsDropped, "a straggler's tags are dropped")),
                };
            }
            return self.unless_it_uncovers(Warrant::Copy);
        }
        let is_intruders = |top: &Stored| top.entry.is_null() && position(&self.checker.theirs, top).is_some();
        let was_replaced = handed_over.first().and_then(|moment| moment.entries.last()).is_some_and(is_intruders);
        if was_replaced && self.checker.has_held(Side::Target, key, written) {
            return Ok(Warrant::Window("window: a copy is overwritten after Cutover's last look"));
        }
        let unversioned = super::versioning(self.world, Side::Source, key) == Versioning::Unversioned;
        if unversioned && !self.honours_conditions() && self.was_raced() {
            return Ok(Warrant::Window("window: the finding UnconditionalDelete"));
        }
        Err(self.broken(Promise::OnlyWhatIsCopied, "the target has no good copy"))
    }

    fn on_target(&self, cut_over: bool) -> Result<Warrant, Violation> {
        let (stored, key, effect) = (self.entry(), &self.mutation.key, self.mutation.effect);
        let (entry, flavor) = (&stored.entry, self.world.flavor(Side::Target));
        let is_theirs = |stored: &Stored| position(&self.checker.theirs, stored).is_some();
        let harmed = match effect {
            Effect::Added => &self.after[..position(self.after, stored).unwrap_or(0)],
            Effect::Removed | Effect::Edited => std::slice::from_ref(stored),
        };
        // Before cutover a marker on the target means nothing.
        let theirs = harmed.iter().find(|it| is_theirs(it) && (cut_over || !it.entry.is_marker()));
        // An overwrite is judged by its removal.
        let undoes = cut_over
            && effect != Effect::Edited
            && !(effect == Effect::Added && entry.is_null() && self.was().iter().any(|it| it.entry.is_null()))
            && read(self.was()) != read(self.after)
            && self.checker.is_clients_doing(key, self.was());
        if cut_over && !self.checker.resumed.contains(key) {
            let what = if undoes { "it lands above a client's change" } else { "the target is the clients'" };
            return Err(self.broken(Promise::ReadsDoNotChange, what));
        }
        if let Some(theirs) = theirs {
            let unseen = self.before.first().is_none_or(|moment| position(&moment.entries, theirs).is_none());
            // Once a copy with no condition has covered the write, the conditions of the next ones hold.
            let on_marker = effect == Effect::Added
                && harmed.iter().skip_while(|it| !same(it, theirs)).any(|below| below.entry.is_marker());
            let unguarded = flavor == Flavor::Generic
                || entry.is_marker()
                || theirs.entry.is_marker()
                || on_marker
                || (effect == Effect::Edited && entry.is_null())
                || (flavor == Flavor::MinIO && (!entry.is_null() || effect == Effect::Removed));
            if unguarded && effect == Effect::Added && is_hidden(self.world, Side::Target, key) {
                return Ok(Warrant::Window(HIDDEN));
            }
            // Its ETag is all that a condition can tell a write by.
            let has_same_bytes =
                |moment: &Moment| moment.entries.last().is_some_and(|it| it.entry.etag == theirs.entry.etag);
            if unseen && theirs.entry.is_null() && self.before.first().is_some_and(has_same_bytes) {
                return Ok(Warrant::Window("window: a rewrite with identical bytes"));
            }
            return match unseen && unguarded {
                true => Ok(Warrant::Window(UNGUARDED)),
                false => Err(self.broken(Promise::ReadsDoNotChange, "it covers or replaces a client's write")),
            };
        }
        let written = number(stored).filter(|_| effect == Effect::Added);
        let returns = written.is_some_and(|written| self.checker.discarded.contains(&(key.clone(), written)));
        if (undoes || returns) && !self.checker.overruled.contains(key) {
            let is_discarded =
                |it: &Stored| number(it).is_some_and(|it| self.checker.discarded.contains(&(key.clone(), it)));
            let source_has_marker = self.checker.entries(Side::Source, key).iter().any(|it| it.entry.is_marker());
            let was_null_marker =
                |moment: &Moment| moment.entries.iter().any(|it| it.entry.is_marker() && it.entry.is_null());
            let lost_its_marker =
                !source_has_marker && self.checker.since(Side::Source, key, 0).iter().any(was_null_marker);
            if lost_its_marker && self.checker.uncovered.contains(key) {
                return Ok(Warrant::Window(NO_TRACE));
            }
            if self.was().is_empty()
                && self.before.last().is_some_and(|moment| moment.versioning == Versioning::Enabled)
                && !self.checker.entries(Side::Source, key).iter().any(is_discarded)
            {
                return Ok(Warrant::Window(NO_TRACE));
            }
            // A copy that was carried late, or was found damaged, looks the same whether it is yet to be made or was removed.
            let is_stray = self.checker.strays.iter().any(|it| number(it) == written);
            let moments = self.checker.since(Side::Target, key, self.checker.cutover.unwrap_or_default());
            let is_taken_back = |it: &Stored| {
                let is_new = position(&moments[0].entries, it).is_none();
                it.entry.is_marker() && !is_theirs(it) && is_new && position(self.was(), it).is_none()
            };
            let was_carried = effect == Effect::Added
                && entry.is_marker()
                && moments.iter().rev().skip(1).flat_map(|moment| &moment.entries).any(is_taken_back);
            let waits =
                |it: &Stored| it.entry.is_marker() && position(self.checker.entries(Side::Source, key), it).is_some();
            if was_carried && self.checker.strays.iter().any(waits) {
                return Ok(Warrant::Window(NO_TRACE));
            }
            if (is_stray && read(self.was()) == read(self.after)) || (returns && self.checker.has(key, Cause::Rot)) {
                return Ok(Warrant::Window(NO_TRACE));
            }
            return match self.was_raced() && (!self.honours_conditions() || read(self.was()).is_none()) {
                true => Ok(Warrant::Window(UNGUARDED)),
                false => Err(self.broken(Promise::ReadsDoNotChange, "an advised answer undoes a client's change")),
            };
        }
        let Some(written) = written else { return Ok(Warrant::Copy) };
        if stored.body != body_of(key, written) || !self.checker.has_held(Side::Source, key, written) {
            return Err(self.broken(Promise::OnlyWhatIsCopied, "the copy has other bytes"));
        }
        let is_ours = |it: &Stored| !is_theirs(it) && position(&self.checker.mirrored, it).is_none();
        let put_back = self.checker.put_back.iter().filter(|it| (&it.0, it.1) == (key, written)).count();
        if self.after.iter().filter(|it| number(it) == Some(written) && is_ours(it)).count() > 1 + put_back {
            return match entry.is_null() && is_hidden(self.world, Side::Target, key) {
                true => Ok(Warrant::Window(HIDDEN)),
                false => Err(self.broken(Promise::StepsCanBeRepeated, "a duplicate")),
            };
        }
        Ok(Warrant::Copy)
    }
}
