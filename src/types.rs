//! Element types, reduction operators and the kinds of call.

use num_complex::Complex;
use std::fmt;

/// Defines an enum whose variants have a stable code and a name.
macro_rules! named_enum {
    ($(#[$meta:meta])* $vis:vis enum $type:ident {
        $($(#[$doc:meta])* $variant:ident = $code:literal, $name:literal;)*
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        $vis enum $type { $($(#[$doc])* $variant,)* }

        impl $type {
            /// Every value.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name used in messages, settings and files.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// The stable number of this value; in the C ABI, its enumerator.
            #[inline(always)]
            pub const fn code(self) -> i32 {
                (const { &[$($code),*] })[self as usize]
            }

            /// The value with this [`code`](Self::code), if there is one.
            #[inline(always)]
            #[allow(dead_code, reason = "not every enum is read back")]
            pub const fn from_code(code: i32) -> Option<Self> {
                // The first values' codes are their places, and a table is quicker than a jump.
                let first = const {
                    let mut first = 0;
                    while first < Self::ALL.len() && Self::ALL[first].code() == first as i32 {
                        first += 1;
                    }
                    first
                };
                if (code as u32 as usize) < first {
                    return Some(Self::ALL[code as u32 as usize]);
                }
                match code { $($code => Some(Self::$variant),)* _ => None }
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.name())
            }
        }
    };
}

named_enum! {
    /// The type of a buffer's elements. Codes below 256 are NCCL's.
    #[non_exhaustive]
    pub enum DataType {
        /// Signed 8-bit integer.
        I8 = 0, "i8";
        /// Unsigned 8-bit integer.
        U8 = 1, "u8";
        /// Signed 32-bit integer.
        I32 = 2, "i32";
        /// Unsigned 32-bit integer.
        U32 = 3, "u32";
        /// Signed 64-bit integer.
        I64 = 4, "i64";
        /// Unsigned 64-bit integer.
        U64 = 5, "u64";
        /// IEEE half precision.
        F16 = 6, "f16";
        /// IEEE single precision.
        F32 = 7, "f32";
        /// IEEE double precision.
        F64 = 8, "f64";
        /// bfloat16.
        Bf16 = 9, "bf16";
        /// 8-bit float with 4 exponent bits and no infinity.
        F8E4M3 = 10, "f8e4m3";
        /// 8-bit float with 5 exponent bits.
        F8E5M2 = 11, "f8e5m2";
        /// Signed 16-bit integer.
        I16 = 256, "i16";
        /// Unsigned 16-bit integer.
        U16 = 257, "u16";
        /// One byte: zero is false, anything else true.
        Bool = 258, "bool";
        /// Two `f16`: real, then imaginary.
        Complex32 = 259, "complex32";
        /// Two `f32`: real, then imaginary.
        Complex64 = 260, "complex64";
        /// Two `f64`: real, then imaginary.
        Complex128 = 261, "complex128";
    }
}

impl DataType {
    /// Bytes in one element.
    #[inline(always)]
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::F8E4M3 | Self::F8E5M2 | Self::Bool => 1,
            Self::F16 | Self::Bf16 | Self::I16 | Self::U16 => 2,
            Self::I32 | Self::U32 | Self::F32 | Self::Complex32 => 4,
            Self::I64 | Self::U64 | Self::F64 | Self::Complex64 => 8,
            Self::Complex128 => 16,
        }
    }
}

named_enum! {
    /// A built-in reduction. NCCL may use every code from 0 up, so ours are negative.
    #[non_exhaustive]
    pub enum ReduceOp {
        /// The sum. Integers wrap.
        Sum = 0, "sum";
        /// The product. Integers wrap.
        Prod = 1, "prod";
        /// The greatest. A NaN loses to a number, and -0 to +0.
        Max = 2, "max";
        /// The least. A NaN loses to a number, and +0 to -0.
        Min = 3, "min";
        /// The sum divided by the rank count. Integers wrap, then truncate toward zero.
        Avg = 4, "avg";
        /// Bitwise and, for integers and bool.
        BitAnd = -256, "band";
        /// Bitwise or, for integers and bool.
        BitOr = -257, "bor";
        /// Bitwise exclusive or, for integers and bool.
        BitXor = -258, "bxor";
    }
}

/// Defines [`Collective`], and [`Routine`] as the same rows and some more.
macro_rules! calls {
    (collectives { $($collectives:tt)* } others { $($others:tt)* }) => {
        named_enum! {
            /// The communication patterns that algorithms implement.
            pub enum Collective { $($collectives)* }
        }

        named_enum! {
            /// What the user called. Each collective has the routine of the same code and name.
            pub enum Routine { $($collectives)* $($others)* }
        }
    };
}

calls! {
    collectives {
        /// Every rank gets the reduction of all inputs.
        AllReduce = 0, "allreduce";
        /// Every rank gets the root's input.
        Broadcast = 1, "broadcast";
        /// The root gets the reduction of all inputs.
        Reduce = 2, "reduce";
        /// Every rank gets every input, in rank order.
        AllGather = 3, "allgather";
        /// Rank `i` gets the reduction of every input's block `i`.
        ReduceScatter = 4, "reducescatter";
        /// Rank `i` gets block `i` of every input, in rank order.
        AllToAll = 5, "alltoall";
        /// The root gets every input, in rank order.
        Gather = 6, "gather";
        /// Rank `i` gets block `i` of the root's input.
        Scatter = 7, "scatter";
        /// No rank finishes before all have started.
        Barrier = 8, "barrier";
    }
    others {
        Split = 9, "split";
        SendRecv = 10, "sendrecv";
        BroadcastBytes = 11, "broadcastbytes";
        AllGatherBytes = 12, "allgatherbytes";
        AllGatherV = 13, "allgatherv";
        ReduceScatterV = 14, "reducescatterv";
        GatherV = 15, "gatherv";
        ScatterV = 16, "scatterv";
        AllToAllV = 17, "alltoallv";
        SparseAllToAll = 18, "sparsealltoall";
        MergeStats = 48, "mergestats";
    }
}

impl Collective {
    #[inline(always)]
    pub fn routine(self) -> Routine {
        Routine::from_code(self.code()).expect("each collective has a routine")
    }

    /// Whether the call takes a root.
    pub const fn is_rooted(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter)
    }

    /// Whether the call takes an operator.
    pub const fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter)
    }

    /// Whether the input holds one block for each rank.
    pub const fn input_per_rank(self) -> bool {
        matches!(self, Self::ReduceScatter | Self::AllToAll | Self::Scatter)
    }

    /// Whether the output holds one block for each rank.
    pub const fn output_per_rank(self) -> bool {
        matches!(self, Self::AllGather | Self::AllToAll | Self::Gather)
    }
}

/// The bits of an 8-bit float with 4 exponent bits ([`DataType::F8E4M3`]).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct F8E4M3(pub u8);

/// The bits of an 8-bit float with 5 exponent bits ([`DataType::F8E5M2`]).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct F8E5M2(pub u8);

/// The byte of a truth value ([`DataType::Bool`]). Rust's `bool` cannot be an element, because a
/// peer may send any byte.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Bool(pub u8);

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that a buffer can hold. Every bit pattern of it is valid.
pub trait Element: sealed::Sealed + Copy + Send + Sync + 'static {
    /// The matching run-time type.
    const TYPE: DataType;
}

macro_rules! elements {
    ($($type:ty => $variant:ident,)*) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const TYPE: DataType = DataType::$variant;
        }
    )*};
}

elements! {
    i8 => I8, u8 => U8, i16 => I16, u16 => U16, i32 => I32, u32 => U32, i64 => I64, u64 => U64,
    half::f16 => F16, half::bf16 => Bf16, f32 => F32, f64 => F64,
    F8E4M3 => F8E4M3, F8E5M2 => F8E5M2, Bool => Bool,
    Complex<half::f16> => Complex32, Complex<f32> => Complex64, Complex<f64> => Complex128,
}
