//! Turns `Health` into kstatus conditions.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};

use crate::engine::control::{Health, State};

const READY: &str = "Ready";
const RECONCILING: &str = "Reconciling";
const STALLED: &str = "Stalled";
const MAX_MESSAGE_BYTES: usize = 4096;

/// Sets Ready, and Reconciling or Stalled while true. Conditions of other types stay.
pub fn show(conditions: &mut Vec<Condition>, health: &Health, generation: i64) {
    set(conditions, READY, health.state == State::Ready, health, generation);
    for (type_, state) in [(RECONCILING, State::Reconciling), (STALLED, State::Stalled)] {
        if health.state == state {
            set(conditions, type_, true, health, generation);
        } else {
            conditions.retain(|condition| condition.type_ != type_);
        }
    }
}

pub fn set(conditions: &mut Vec<Condition>, type_: &str, holds: bool, health: &Health, generation: i64) {
    let mut new = Condition {
        type_: type_.into(),
        status: if holds { "True" } else { "False" }.into(),
        reason: health.reason.to_string(),
        message: clip(&health.message, MAX_MESSAGE_BYTES).into(),
        observed_generation: Some(generation),
        last_transition_time: Time(Timestamp::now()),
    };
    match conditions.iter_mut().find(|old| old.type_ == type_) {
        Some(old) => {
            if old.status == new.status {
                new.last_transition_time = old.last_transition_time.clone();
            }
            *old = new;
        }
        None => conditions.push(new),
    }
}

/// The health that these conditions show.
pub fn health(conditions: &[Condition]) -> Option<Health> {
    let ready = conditions.iter().find(|condition| condition.type_ == READY)?;
    let state = match (ready.status.as_str(), conditions.iter().any(|condition| condition.type_ == STALLED)) {
        ("True", _) => State::Ready,
        (_, true) => State::Stalled,
        (_, false) => State::Reconciling,
    };
    Some(Health::new(state, ready.reason.parse().ok()?, &ready.message))
}

pub fn clip(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::reason::Reason;

    #[test]
    fn reconciling_and_stalled_are_there_only_while_true() {
        let mut conditions = Vec::new();
        for (state, expected) in [
            (State::Reconciling, vec!["Ready=False", "Reconciling=True"]),
            (State::Stalled, vec!["Ready=False", "Stalled=True"]),
            (State::Ready, vec!["Ready=True"]),
        ] {
            let given = Health::new(state, Reason::Retrying, "Because.");
            show(&mut conditions, &given, 1);
            let shown: Vec<_> = conditions.iter().map(|one| format!("{}={}", one.type_, one.status)).collect();
            assert_eq!(shown, expected);
            assert_eq!(health(&conditions), Some(given));
        }
    }

    #[test]
    fn the_same_health_later_changes_nothing() {
        let (mut conditions, health) = (Vec::new(), Health::new(State::Stalled, Reason::Retrying, "Because."));
        show(&mut conditions, &health, 1);
        conditions.iter_mut().for_each(|earlier| earlier.last_transition_time = Time(Timestamp::UNIX_EPOCH));
        let first = conditions.clone();
        show(&mut conditions, &health, 1);
        assert_eq!(conditions, first);
    }
}
