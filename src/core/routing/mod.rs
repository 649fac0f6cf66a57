//! Which side a bucket's clients are on, as both stores record it, and what a move and a gateway say to each other.

pub mod heartbeat;
pub mod protocol;
pub mod registration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::api::Flavor;
use crate::api::switch::Side;

/// A bucket's route. Of two, the one with the higher revision holds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Routing {
    pub revision: u64,
    pub move_id: String,
    pub target: Address,
    /// For a replica that can learn nothing else of that pool.
    pub target_flavor: Option<Flavor>,
    pub clients: Side,
    pub state: SwitchState,
    /// How often the clients have changed sides.
    pub switches: u64,
    /// Once the target is the clients', the gateway refuses them and does not send them there.
    pub fenced: bool,
    /// The replicas report what changes. It ends when Drain begins, and with it the way back.
    pub tracked: bool,
    /// What is known of the side that the clients left.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub handover: Option<Box<Handover>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Address {
    pub pool: String,
    pub endpoint: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum SwitchState {
    /// Reads and writes go to `clients`.
    #[default]
    Settled,
    /// A switch away from `clients` may be committed at any moment.
    Proposed,
    /// The switch to `clients` is decided. Reads go there, and writes wait until every replica's reads do.
    Committed,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Handover {
    /// The time of the switch by the source's clock and by the target's. No client wrote to its new side before it.
    pub times: [Timestamp; 2],
    /// The last checking pass saw every entry that is no newer than this, by the old side's clock.
    pub checked_time: Timestamp,
    /// How many those were.
    pub checked_entries: i64,
    /// A `CutoverRecord` of the newer entries, each of which has its equal on the new side.
    pub followed: String,
    /// As in `status.carriedEdits`.
    pub carried_edits: Vec<String>,
    /// Digests of the entries, and of the whole keys, that the new side never got.
    pub strangers: Vec<String>,
    /// A `CutoverRecord` of all but those, once the old side has been listed.
    pub verified: Option<String>,
}

impl Routing {
    pub fn proposed(&self) -> Self {
        Self { state: SwitchState::Proposed, ..self.revised() }
    }

    pub fn committed(&self, handover: Handover) -> Self {
        let (clients, switches, handover) = (self.clients.other(), self.switches + 1, Some(Box::new(handover)));
        Self { state: SwitchState::Committed, clients, switches, handover, ..self.revised() }
    }

    /// Gives a proposal up, or releases the writes after a commit.
    pub fn settled(&self) -> Self {
        Self { state: SwitchState::Settled, ..self.revised() }
    }

    pub fn revised(&self) -> Self {
        Self { revision: self.revision + 1, ..self.clone() }
    }

    /// Whether it says no more than having no route does.
    pub fn is_void(&self) -> bool {
        !self.tracked && self.clients == Side::Source
    }
}

/// What a bucket policy tests of the connection that a request came on, which behind a gateway is the gateway's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ConnectionTests {
    pub address: bool,
    pub encryption: bool,
}

/// A policy that is not JSON may test anything.
pub fn connection_tests(policy: &str) -> ConnectionTests {
    // Written out again, so that no escape hides a name.
    let Ok(text) = policy.parse::<serde_json::Value>().map(|policy| policy.to_string().to_lowercase()) else {
        return ConnectionTests { address: true, encryption: true };
    };
    let has = |names: &[&str]| names.iter().any(|name| text.contains(name));
    ConnectionTests {
        address: has(&["aws:sourceip", "aws:sourcevpc", "aws:vpcsourceip"]),
        encryption: has(&["aws:securetransport", "s3:tlsversion"]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_is_a_stored_format() {
        let text = r#"{"revision":3,"moveId":"ab","target":{"pool":"new","endpoint":"http://new.invalid"},"targetFlavor":null,"clients":"Target","state":"Committed","switches":1,"fenced":false,"tracked":true,"handover":{"times":["1970-01-01T00:00:00Z","1970-01-01T00:00:00Z"],"checkedTime":"1970-01-01T00:00:00Z","checkedEntries":0,"followed":"","carriedEdits":[],"strangers":[],"verified":null}}"#;
        let target = Address { pool: "new".into(), endpoint: "http://new.invalid".into() };
        let first = Routing { revision: 1, move_id: "ab".into(), target, tracked: true, ..Routing::default() };
        let committed = first.proposed().committed(Handover::default());
        assert_eq!(serde_json::to_string(&committed).unwrap(), text);
        assert_eq!(serde_json::from_str::<Routing>(text).unwrap(), committed);
    }
}
