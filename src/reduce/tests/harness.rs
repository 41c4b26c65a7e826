//! Seeded data, guarded buffers, and a fold checked at every SIMD level.

use super::reference::{self, Value, is_float, part_type, partial_type};
use crate::reduce::level::Level;
use crate::reduce::{Operator, Reducer, Source, Store};
use crate::types::{DataType, ReduceOp};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

pub struct Random(TestRng);

impl Random {
    pub fn new() -> Random {
        Random(TestRng::deterministic_rng(RngAlgorithm::XorShift))
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.0.next_u64() as usize % limit
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    pub fn bytes(&mut self, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        self.0.fill_bytes(&mut bytes);
        bytes
    }

    /// Floats of nearby sizes, whose sums depend on their order. One value in `wild` is instead an
    /// extreme, or any bits at all.
    pub fn elements(&mut self, dtype: DataType, count: usize, wild: usize) -> Vec<u8> {
        let part = part_type(dtype);
        let size = part.size();
        let mut out = Vec::new();
        for _ in 0..count * dtype.size() / size {
            let sign = 1u64 << (8 * size - 1);
            let x = (self.0.next_u64() as f64 / u64::MAX as f64 + 0.4) * self.pick(&[1.0, -1.0]);
            match (self.below(2 * wild), is_float(part)) {
                (0, _) => {
                    let extreme = self.pick(&[0, 1, sign, sign + 1, sign - 1, u64::MAX]);
                    out.extend(&extreme.to_le_bytes()[..size]);
                }
                (1, _) => out.extend(self.bytes(size)),
                _ if part == DataType::Bool => out.push(self.pick(&[0, 0, 0, 1, 2, 0x80])),
                (_, false) => out.extend(self.bytes(size)),
                _ if size == 8 => reference::encode(part, Value::Double(x.into()), &mut out),
                _ => reference::encode(part, Value::Single((x as f32).into()), &mut out),
            }
        }
        out
    }

    /// Every operator that `dtype` accepts.
    pub fn operators(&mut self, dtype: DataType) -> Vec<Operator> {
        let mut scalar = [0xee; 16];
        scalar[..dtype.size()].copy_from_slice(&self.elements(dtype, 1, 1000));
        let builtin = ReduceOp::ALL.iter().map(|op| Operator::Builtin(*op));
        let all = builtin.chain([Operator::PreMulSum { dtype, scalar }]);
        all.filter(|op| op.check(dtype).is_ok()).collect()
    }
}

const GUARD: u8 = 0xa5;

/// Bytes at a chosen offset from a cache line, with guard bytes on both sides.
pub struct Guarded {
    memory: Vec<u8>,
    range: std::ops::Range<usize>,
}

impl Guarded {
    pub fn new(contents: &[u8], offset: usize) -> Guarded {
        let mut memory = vec![GUARD; contents.len() + 512];
        let start = memory.as_ptr().addr().wrapping_neg() % 64 + 64 + offset;
        let range = start..start + contents.len();
        memory[range.clone()].copy_from_slice(contents);
        Guarded { memory, range }
    }

    pub fn data(&mut self) -> *mut u8 {
        self.memory.as_mut_ptr().wrapping_add(self.range.start)
    }

    /// Fails if a guard byte has changed.
    pub fn contents(&self) -> &[u8] {
        let mut guards =
            self.memory[..self.range.start].iter().chain(&self.memory[self.range.end..]);
        assert!(guards.all(|byte| *byte == GUARD), "a write outside the buffer");
        &self.memory[self.range.clone()]
    }
}

#[derive(Clone)]
pub struct Case {
    pub op: Operator,
    pub dtype: DataType,
    pub ranks: usize,
    /// Bytes, and whether they are partials.
    pub sources: Vec<(Vec<u8>, bool)>,
    pub into_partial: bool,
    pub store: Store,
    /// Of the output from a cache line. The sources' offsets differ from it and from each other.
    pub offset: usize,
    /// The source that is also the output.
    pub alias: Option<usize>,
}

impl Case {
    /// A finished fold of leaves.
    pub fn new(op: &Operator, dtype: DataType, leaves: Vec<Vec<u8>>) -> Case {
        Case {
            op: op.clone(),
            dtype,
            ranks: leaves.len(),
            sources: leaves.into_iter().map(|bytes| (bytes, false)).collect(),
            into_partial: false,
            store: Store::Cached,
            offset: 0,
            alias: None,
        }
    }

    pub fn type_of(&self, partial: bool) -> DataType {
        if partial { partial_type(self.dtype) } else { self.dtype }
    }

    pub fn run(&self, level: Level) -> Vec<u8> {
        let reducer = Reducer::at_level(level, &self.op, self.dtype, self.ranks);
        let size = |partial| if partial { reducer.partial_size() } else { reducer.element_size() };
        let count = self.sources[0].0.len() / size(self.sources[0].1);
        let (mut buffers, mut sources) = (Vec::new(), Vec::new());
        for (index, (bytes, partial)) in self.sources.iter().enumerate() {
            let step = if self.alias == Some(index) { 1 } else { index + 2 };
            buffers.push(Guarded::new(bytes, self.offset * step % 64));
            sources.push(Source { data: buffers[index].data(), partial: *partial });
        }
        buffers.push(Guarded::new(&vec![0x5a; count * size(self.into_partial)], self.offset));
        let output = self.alias.unwrap_or(sources.len());
        // SAFETY: each buffer holds `count` elements of its width.
        unsafe {
            reducer.fold(buffers[output].data(), self.into_partial, &sources, count, self.store);
        }
        for (index, (bytes, _)) in self.sources.iter().enumerate() {
            assert!(index == output || buffers[index].contents() == bytes, "a source changed");
        }
        buffers[output].contents().to_vec()
    }

    pub fn expected(&self) -> Vec<u8> {
        reference::fold(&self.op, self.dtype, self.ranks, &self.sources, self.into_partial)
    }

    /// Compares every level with the scalar model.
    pub fn check(&self) {
        self.check_against(&self.expected());
    }

    pub fn check_against(&self, expected: &[u8]) {
        for (number, level) in Level::available().enumerate() {
            self.compare(number, &self.run(level), expected);
        }
    }

    pub fn compare(&self, level: usize, result: &[u8], expected: &[u8]) {
        assert_eq!(result.len(), expected.len());
        let dtype = self.type_of(self.into_partial);
        let pairs = result.chunks(dtype.size()).zip(expected.chunks(dtype.size()));
        for (index, (got, wanted)) in pairs.enumerate() {
            if got != wanted && !reference::same(dtype, got, wanted) {
                let operands = self.sources.iter().take(9).map(|(bytes, partial)| {
                    let size = self.type_of(*partial).size();
                    (&bytes[index * size..][..size], partial)
                });
                panic!(
                    "level {level}, {} of {} {} sources, {} ranks, into partial {}, {:?}, offset \
                     {}, alias {:?}: element {index} of {} is {got:02x?}, not {wanted:02x?}, from \
                     {:02x?}",
                    Operator::name_of(self.op.code()),
                    self.sources.len(),
                    self.dtype,
                    self.ranks,
                    self.into_partial,
                    self.store,
                    self.offset,
                    self.alias,
                    result.len() / dtype.size(),
                    operands.collect::<Vec<_>>(),
                );
            }
        }
    }
}
