//! Feeds arbitrary bytes to each decoder and to the control plane, and checks what must hold whatever they are: an error or
//! a valid value, no panic, and memory in proportion to the input.
//!
//! The property tests and `make fuzz` share these entry points. Nothing here opens a connection.

#[cfg(test)]
mod allocation_tests;
mod links;
mod machines;
mod memory;
mod records;
mod settings;
mod statistics;
#[cfg(test)]
mod tests;
mod tuning;

/// The heap that a decoder may use: room for one eager message or a connection's buffers, and so much for each byte that has
/// really arrived. A length that is only declared must cost nothing.
const FIXED_BYTES: usize = 560 << 10;
const BYTES_PER_BYTE: usize = 64;

struct Decoder {
    name: &'static str,
    /// Panics if an invariant fails. True if the input was accepted as valid.
    check: fn(&[u8]) -> bool,
    /// Valid inputs, for mutations to start from.
    samples: fn() -> Vec<Vec<u8>>,
}

const DECODERS: &[Decoder] = &[
    Decoder { name: "id", check: records::id, samples: records::ids },
    Decoder { name: "resealed id", check: records::resealed_id, samples: records::ids },
    Decoder { name: "control frame", check: records::frame, samples: records::frames },
    Decoder { name: "control message", check: records::message, samples: records::messages },
    Decoder { name: "state machines", check: machines::run, samples: machines::scripts },
    Decoder { name: "bootstrap parts", check: records::round, samples: records::rounds },
    Decoder { name: "TCP stream", check: links::stream, samples: links::streams },
    Decoder { name: "ring", check: links::ring, samples: links::rings },
    Decoder { name: "status block", check: links::status_block, samples: links::status_blocks },
    Decoder { name: "envelopes", check: links::envelopes, samples: links::conversations },
    Decoder { name: "settings", check: settings::settings, samples: settings::environments },
    Decoder { name: "algorithms", check: settings::algorithms, samples: settings::algorithm_lists },
    Decoder { name: "launcher", check: settings::launch, samples: settings::launches },
    Decoder { name: "statistics", check: statistics::file, samples: statistics::files },
    Decoder { name: "tuning", check: tuning::file, samples: tuning::files },
];

impl Decoder {
    fn feed(&self, input: &[u8]) -> bool {
        let (accepted, peak) = memory::peak(|| (self.check)(input));
        let allowed = FIXED_BYTES + BYTES_PER_BYTE * input.len();
        assert!(peak <= allowed, "{}: {} bytes of input took {peak}", self.name, input.len());
        accepted
    }
}

/// Feeds `input` to the decoder that its first byte picks.
pub fn feed_any(input: &[u8]) {
    if let Some((&choice, rest)) = input.split_first() {
        DECODERS[usize::from(choice) % DECODERS.len()].feed(rest);
    }
}

/// Every decoder's samples, as input for [`feed_any`].
pub fn corpus() -> impl Iterator<Item = Vec<u8>> {
    DECODERS.iter().zip(0..).flat_map(|(decoder, choice)| {
        (decoder.samples)().into_iter().map(move |sample| [vec![choice], sample].concat())
    })
}
