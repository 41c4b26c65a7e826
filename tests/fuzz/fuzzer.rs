//! The program of `make fuzz`. It starts from the decoders' valid samples.

#![no_main]

libfuzzer_sys::fuzz_target!(
    init: {
        for (number, sample) in collrs::fuzz::corpus().enumerate() {
            std::fs::write(format!("corpus/sample-{number}"), sample).expect("a corpus folder");
        }
    },
    |input: &[u8]| collrs::fuzz::feed_any(input)
);
