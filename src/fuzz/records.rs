//! Ids, handshakes, control messages, and the parts of a bootstrap inside them.

use crate::config::Transport;
use crate::control::{Introduction, RankTable, disagreement, list, locate};
use crate::error::{ErrorKind, Fault};
use crate::reduce::Operator;
use crate::wire::{self, Address, Challenge, Fingerprint, Hello, ID_BYTES, Invitation, Key, Lane};
use crate::wire::{Message, Purpose, Venue, Verdict};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::hint::black_box;

const KEY: Key = Key([7; 16]);
const HELLO: Hello = Hello {
    job: [1; 16],
    dialer: [2; 16],
    listener: None,
    nonce: [4; 16],
    purpose: Purpose::Control,
};

pub fn ids() -> Vec<Vec<u8>> {
    let addresses = vec![[192, 0, 2, 1].into(), [0x2001, 0xdb8, 0, 0, 0, 0, 0, 1].into()];
    let venue =
        |has_comm_id, addresses| Venue { name: [2; 16], has_comm_id, port: 50000, addresses };
    let venues = [venue(true, Vec::new()), venue(false, addresses)];
    venues.map(|venue| Invitation { key: KEY, venue }.encode().to_vec()).into()
}

/// A short id is padded, as one in a zeroed buffer would be.
fn padded(input: &[u8]) -> [u8; ID_BYTES] {
    std::array::from_fn(|index| input.get(index).copied().unwrap_or(0))
}

pub fn id(input: &[u8]) -> bool {
    match Invitation::decode(&padded(input)) {
        Ok(invitation) => {
            assert!(Invitation::decode(&invitation.encode()).unwrap() == invitation);
            true
        }
        Err(error) => {
            assert_eq!(error.kind(), ErrorKind::InvalidArgument);
            false
        }
    }
}

/// With the checksum repaired, so that the fields behind it are reached.
pub fn resealed_id(input: &[u8]) -> bool {
    let mut bytes = padded(input);
    let (checked, checksum) = bytes.split_at_mut(ID_BYTES - 4);
    checksum.copy_from_slice(&wire::digest::<4>(&[checked]));
    id(&bytes)
}

pub fn hellos() -> Vec<Vec<u8>> {
    let data = Hello { listener: Some([3; 16]), purpose: Purpose::Data, ..HELLO };
    [HELLO, data].map(|hello| hello.encode()).into()
}

/// The listener's side, up to a proof made of the same bytes.
pub fn hello(input: &[u8]) -> bool {
    match Hello::decode(input) {
        Ok(Some(hello)) => {
            assert_eq!(Hello::decode(&hello.encode()), Ok(Some(hello)));
            let challenge = Challenge::new(&KEY, &hello, [3; 16], [9; 16]);
            assert!(!challenge.accepts(&KEY, &hello, &input[input.len() - 32..]));
            assert!(!challenge.accepts(&KEY, &hello, &input[..input.len() % 32]));
            return true;
        }
        Ok(None) => assert!(input.len() < Hello::BYTES),
        Err(refusal) => assert!(!refusal.to_string().is_empty()),
    }
    false
}

pub fn challenges() -> Vec<Vec<u8>> {
    let challenge = Challenge::new(&KEY, &HELLO, [3; 16], [9; 16]).encode();
    vec![[challenge, vec![Verdict::Accepted as u8]].concat()]
}

/// The dialer's side: a challenge, then a verdict. Only the genuine challenge is answered.
pub fn challenge(input: &[u8]) -> bool {
    let Ok(decoded) = Challenge::decode(input) else { return false };
    assert_eq!(decoded.is_some(), input.len() >= Challenge::BYTES);
    let Some(challenge) = decoded else { return false };
    assert_eq!(challenge.encode(), input[..Challenge::BYTES]);
    let genuine = challenge == Challenge::new(&KEY, &HELLO, [3; 16], [9; 16]);
    assert_eq!(challenge.answer(&KEY, &HELLO).is_ok(), genuine);
    genuine && input.get(Challenge::BYTES).copied().and_then(Verdict::decode).is_some()
}

/// Valid encodings of every variant of the enum `T`, so that a new one needs no sample written.
/// After the tag, patterns of 0 and 1 are valid as numbers, lengths, options and most other tags.
fn variants<T: Serialize + DeserializeOwned>() -> Vec<Vec<u8>> {
    let mut found = BTreeSet::new();
    for (tag, first) in (0..64).flat_map(|tag| [(tag, 1), (tag, 3)]) {
        for pattern in 0..16 {
            let filler = (0..512).map(|index| (pattern >> (index % 4)) & 1);
            let bytes: Vec<u8> = [tag, first].into_iter().chain(filler).collect();
            found.extend(wire::decode::<T>(&bytes).ok().map(|value| wire::encode(&value)));
        }
    }
    found.into_iter().collect()
}

pub fn messages() -> Vec<Vec<u8>> {
    variants::<Message>()
}

/// Puts a peer's call into the words of an error.
pub fn describe(call: Fingerprint) {
    let words = [call.routine_name(), &call.type_name(), Operator::name_of(call.operator())];
    assert!(words[..2].iter().all(|word| !word.is_empty()), "{words:?}");
}

pub fn message(input: &[u8]) -> bool {
    let message = match wire::decode::<Message>(input) {
        Ok(message) => message,
        Err(error) => {
            assert_eq!(error.kind(), ErrorKind::Remote);
            return false;
        }
    };
    let frame = message.frame();
    assert!(frame.len() <= 4 + input.len());
    let (again, length) = Message::unframe(&frame).unwrap().unwrap();
    assert!(again == message && length == frame.len());
    match message {
        Message::Absent { ranks, .. } => drop(black_box(list(&ranks))),
        Message::Status { report: Some(report), .. } => report.calls.into_iter().for_each(describe),
        _ => {}
    }
    true
}

pub fn frames() -> Vec<Vec<u8>> {
    let frame = |body: &Vec<u8>| wire::decode::<Message>(body).unwrap().frame();
    messages().chunks(8).map(|bodies| bodies.iter().flat_map(frame).collect()).collect()
}

/// A control channel's stream.
pub fn frame(mut input: &[u8]) -> bool {
    while let Ok(Some((_, length))) = Message::unframe(input) {
        assert!(length > 4, "no message is empty");
        assert_eq!(Message::unframe(&input[..length - 1]), Ok(None));
        input = &input[length..];
    }
    input.is_empty()
}

/// Every rank's part in a round of an init.
#[derive(Serialize, Deserialize)]
enum Round {
    /// With the network that each rank found.
    Introductions(Vec<(Introduction, usize)>),
    Settings(Vec<Vec<String>>),
    Offers(Vec<(Address, Option<u64>)>),
}

pub fn rounds() -> Vec<Vec<u8>> {
    variants::<Round>()
}

pub fn round(input: &[u8]) -> bool {
    match wire::decode(input) {
        Err(_) => return false,
        Ok(Round::Introductions(parts)) => {
            let (ranks, networks): (Vec<_>, Vec<_>) = parts.into_iter().unzip();
            let members = locate(&ranks, &networks);
            assert_eq!(members.len(), ranks.len());
            for (rank, member) in members.iter().enumerate() {
                assert!(member.cores >= 1 && member.group <= rank);
                let lowest = &members[member.group];
                assert_eq!((lowest.group, lowest.network), (member.group, member.network));
            }
            if let Some(last) = members.len().checked_sub(1) {
                assert!(RankTable::new(members, last, Transport::Auto).local_ranks[last].is_some());
            }
        }
        Ok(Round::Settings(settings)) => {
            let error = disagreement(&settings);
            assert!(error.ranks().iter().all(|&rank| rank < settings.len()));
            assert!(matches!(error.fault(), None | Some(Fault::Mismatch)));
        }
        Ok(Round::Offers(offers)) => assert_eq!(wire::decode(&wire::encode(&offers)), Ok(offers)),
    }
    true
}
