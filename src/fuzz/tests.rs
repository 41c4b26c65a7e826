//! Seeded mutations of every decoder's samples, and the inputs that once broke one.

use super::{DECODERS, Decoder, corpus, feed_any, memory};
use crate::wire::{self, Message, Parts, Step};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};
use std::cell::Cell;

const CASES: u32 = 2000;

/// Extreme numbers as words, as variable-length integers and as text, and awkward characters.
const TOKENS: &[&[u8]] = &[
    &[0; 8],
    &[0xff; 8],
    &[0xff, 0xff, 0xff, 0x03],
    &[0xff, 0xff, 0xff, 0x7f],
    &[0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x01],
    b"18446744073709551615",
    b"-1",
    b"1e19",
    b"1e-19",
    b"nan",
    b"[",
    "İ\u{2003}".as_bytes(),
];

#[derive(Clone, Debug)]
enum Edit {
    Truncate,
    Flip(u8),
    Overwrite(Vec<u8>),
    Insert(Vec<u8>),
    Delete(usize),
    Repeat(usize),
}

fn edit() -> impl Strategy<Value = Edit> {
    let bytes = || prop_oneof![select(TOKENS).prop_map(Vec::from), vec(any::<u8>(), 1..5)];
    prop_oneof![
        1 => Just(Edit::Truncate),
        4 => (0..8_u8).prop_map(Edit::Flip),
        3 => bytes().prop_map(Edit::Overwrite),
        2 => bytes().prop_map(Edit::Insert),
        1 => (1..9_usize).prop_map(Edit::Delete),
        1 => (1..65_usize).prop_map(Edit::Repeat),
    ]
}

fn apply(mut bytes: Vec<u8>, (place, edit): (Index, Edit)) -> Vec<u8> {
    let (at, len) = (place.index(bytes.len() + 1), bytes.len());
    let span = |count: usize| at..len.min(at + count);
    match edit {
        Edit::Truncate => bytes.truncate(at),
        Edit::Flip(bit) => bytes[span(1)].iter_mut().for_each(|byte| *byte ^= 1 << bit),
        Edit::Overwrite(new) => drop(bytes.splice(span(new.len()), new)),
        Edit::Insert(new) => drop(bytes.splice(span(0), new)),
        Edit::Delete(count) => drop(bytes.drain(span(count))),
        Edit::Repeat(count) => drop(bytes.splice(span(0), bytes[span(count)].to_vec())),
    }
    bytes
}

#[test]
fn every_sample_is_accepted_and_survives_every_truncation() {
    for decoder in DECODERS {
        for sample in (decoder.samples)() {
            assert!(decoder.feed(&sample), "{} refused {sample:?}", decoder.name);
            // Past its opening, a long sample is payload.
            for len in 0..sample.len().min(500) {
                decoder.feed(&sample[..len]);
            }
        }
    }
    corpus().for_each(|input| feed_any(&input));
}

#[test]
fn mutated_input_gives_an_error_or_a_valid_value() {
    for decoder in DECODERS {
        let inputs = (select((decoder.samples)()), vec((any::<Index>(), edit()), 1..5))
            .prop_map(|(sample, edits)| edits.into_iter().fold(sample, apply));
        let config = Config {
            cases: CASES,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        };
        let accepted = Cell::new(0);
        let outcome = TestRunner::new(config).run(&inputs, |input| {
            accepted.set(accepted.get() + u32::from(decoder.feed(&input)));
            Ok(())
        });
        outcome.unwrap_or_else(|failure| panic!("{}: {failure}", decoder.name));
        // Mutations that all fail, or all pass, would test one path only.
        assert!((1..CASES).contains(&accepted.get()), "{}: {accepted:?}", decoder.name);
    }
}

#[test]
#[should_panic(expected = "4 bytes of input took 1048576")]
fn a_decoder_that_trusts_a_declared_length_is_caught() {
    let check = |input: &[u8]| {
        let declared = u32::from_le_bytes(input.try_into().unwrap());
        std::hint::black_box(Vec::<u8>::with_capacity(declared as usize)).is_empty()
    };
    Decoder { name: "trusting", check, samples: Vec::new }.feed(&(1_u32 << 20).to_le_bytes());
}

#[test]
fn a_statistic_with_a_name_wider_than_a_format_allows_is_shown() {
    let name = "n".repeat(70_000);
    let file =
        format!(r#"{{"version":1,"statistics":{{"{name}":{{"count":1,"value":1,"max":1}}}}}}"#);
    assert!(super::statistics::file(file.as_bytes()));
}

#[test]
fn the_longest_control_message_takes_little_more_memory_than_its_bytes() {
    const BYTES: usize = (64 << 20) - 64;
    let frame = |step| Message::Bootstrap { job: [1; 16], from: 1, to: 0, step }.frame();
    // The most entries that fit, as each is encoded in the fewest bytes. The last is a count.
    let filled = |empty: Step, count: usize| {
        let mut bytes = frame(empty);
        bytes.pop();
        bytes.extend(wire::encode(&count));
        bytes.resize(bytes.len() + BYTES, 0);
        let length = bytes.len() as u32 - 4;
        bytes[..4].copy_from_slice(&length.to_le_bytes());
        bytes
    };
    for list in [Step::Absent(Vec::new()), Step::Abort(crate::Error::usage(""))] {
        let bytes = filled(list, BYTES);
        let (decoded, peak) = memory::peak(|| Message::unframe(&bytes).is_ok());
        assert!(!decoded && peak < 8 << 20, "{peak}");
    }
    let bytes = filled(Step::Up { round: 1, is_last: false, parts: Parts::default() }, BYTES);
    let ((), peak) = memory::peak(|| {
        let Ok(Some((Message::Bootstrap { step: Step::Up { parts, .. }, .. }, _))) =
            Message::unframe(&bytes)
        else {
            panic!("a table of this size is allowed");
        };
        assert!(parts.values::<Vec<u8>>(0..1 << 16).is_err());
    });
    assert!(peak < BYTES + (8 << 20), "{peak}");
}
