//! Loom's atomics, with two additions. One ordering of the library can be weakened, which shows that
//! the models depend on it. And all zeros is a valid atomic, as it is in the library.

use loom::sync::atomic::AtomicU64 as Word;
use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::marker::PhantomData;
use std::panic::Location;
use std::process::Command;
use std::rc::Rc;
use std::sync::atomic::Ordering::{self, *};

pub use loom::thread::yield_now;

/// Names the ordering that a child process weakens.
const VARIABLE: &str = "LOOM_WEAKEN";
const CAUGHT: i32 = 77;

type Site = &'static Location<'static>;

// All of a model's threads run on the thread of its test.
thread_local! {
    static WORDS: RefCell<Vec<Rc<Word>>> = const { RefCell::new(Vec::new()) };
    /// How many of the first words no atomic has taken yet.
    static SPARE: Cell<usize> = const { Cell::new(0) };
    static SITES: RefCell<BTreeSet<Site>> = const { RefCell::new(BTreeSet::new()) };
    static WEAKENED: Option<String> = std::env::var(VARIABLE).ok();
}

/// Begins a run of a model, in which so many atomics are constants or zeroed memory.
pub fn prepare(zeroed: usize) {
    WORDS.set((0..zeroed).map(|_| Rc::new(Word::new(0))).collect());
    SPARE.set(zeroed);
}

/// `ordering`, or `weaker` if this is the place to weaken.
#[track_caller]
fn order(ordering: Ordering, weaker: Ordering) -> Ordering {
    if ordering == Relaxed {
        return Relaxed;
    }
    let site = Location::caller();
    SITES.with_borrow_mut(|sites| sites.insert(site));
    let is_weakened = WEAKENED.with(|it| it.as_ref().is_some_and(|it| *it == site.to_string()));
    if is_weakened { weaker } else { ordering }
}

#[track_caller]
pub fn fence(ordering: Ordering) {
    match order(ordering, if ordering == SeqCst { AcqRel } else { Relaxed }) {
        Relaxed => {}
        ordering => loom::sync::atomic::fence(ordering),
    }
}

/// Runs `models`. Then it weakens each ordering that they met in `files`, one at a time, and expects
/// them to fail. That happens in child processes, as a model cannot always unwind.
pub fn check_orderings(files: &[&str], models: impl Fn()) {
    if WEAKENED.with(Option::is_some) {
        std::panic::set_hook(Box::new(|_| std::process::exit(CAUGHT)));
        return models();
    }
    models();
    let (sites, test) = (SITES.take(), std::thread::current());
    let is_caught = |site: &Site| {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args(["--exact", test.name().unwrap()]).env(VARIABLE, site.to_string());
        child.output().unwrap().status.code() == Some(CAUGHT)
    };
    for file in files {
        let sites = Vec::from_iter(sites.iter().filter(|site| site.file().ends_with(file)));
        assert!(!sites.is_empty(), "no model meets an ordering in {file}");
        let missed = sites.iter().filter(|site| !is_caught(site));
        let missed = Vec::from_iter(missed.map(ToString::to_string));
        assert!(missed.is_empty(), "no model needs the orderings at {missed:#?}");
        println!("{file}: each of {} orderings is needed", sites.len());
    }
}

pub trait Bits: Copy {
    fn into_bits(self) -> u64;
    fn from_bits(bits: u64) -> Self;
}

impl<T> Bits for *mut T {
    fn into_bits(self) -> u64 {
        self.expose_provenance() as u64
    }

    fn from_bits(bits: u64) -> Self {
        std::ptr::with_exposed_provenance_mut(bits as usize)
    }
}

/// The number of its word, from one. Zero is an atomic that has not been used.
pub struct Atomic<T>(std::sync::atomic::AtomicUsize, PhantomData<fn() -> T>);

macro_rules! integers {
    ($($name:ident: $integer:ty),*) => {$(
        pub type $name = Atomic<$integer>;

        impl Bits for $integer {
            fn into_bits(self) -> u64 {
                self as _
            }

            fn from_bits(bits: u64) -> Self {
                bits as _
            }
        }

        impl $name {
            pub const fn new(value: $integer) -> Self {
                assert!(value == 0);
                Self::unused()
            }
        }
    )*};
}

integers!(AtomicU32: u32, AtomicU64: u64, AtomicUsize: usize);

/// It checks that whoever loads a pointer has also seen all that came before its store. Loom cannot
/// watch the memory behind it.
pub struct AtomicPtr<T>(Atomic<*mut (*mut T, Plain)>);

impl<T> AtomicPtr<T> {
    pub const fn new(value: *mut T) -> Self {
        assert!(value.is_null());
        Self(Atomic::unused())
    }

    fn witnessed(value: *mut T) -> *mut (*mut T, Plain) {
        Box::into_raw(Box::new((value, Plain::default())))
    }

    #[track_caller]
    pub fn load(&self, ordering: Ordering) -> *mut T {
        // SAFETY: the pairs are never freed.
        let pair = unsafe { self.0.load(ordering).as_ref() };
        pair.inspect(|pair| _ = pair.1.read()).map_or(std::ptr::null_mut(), |pair| pair.0)
    }

    #[track_caller]
    pub fn store(&self, value: *mut T, ordering: Ordering) {
        self.0.store(Self::witnessed(value), ordering)
    }

    #[track_caller]
    pub fn compare_exchange(
        &self,
        old: *mut T,
        new: *mut T,
        ok: Ordering,
        not: Ordering,
    ) -> Result<(), ()> {
        assert!(old.is_null());
        self.0.compare_exchange(old.cast(), Self::witnessed(new), ok, not).map(drop).map_err(drop)
    }
}

impl<T> Default for Atomic<T> {
    fn default() -> Self {
        let word = Rc::new(Word::new(0));
        WORDS.with_borrow_mut(|words| {
            words.push(word);
            Self(words.len().into(), PhantomData)
        })
    }
}

impl<T> std::fmt::Debug for Atomic<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "word {:?}", self.0)
    }
}

macro_rules! updates {
    ($($name:ident),*) => {$(
        #[track_caller]
        pub fn $name(&self, value: T, ordering: Ordering) -> T {
            T::from_bits(self.word().$name(value.into_bits(), order(ordering, Relaxed)))
        }
    )*};
}

impl<T: Bits> Atomic<T> {
    const fn unused() -> Self {
        Self(std::sync::atomic::AtomicUsize::new(0), PhantomData)
    }

    fn word(&self) -> Rc<Word> {
        if self.0.load(Relaxed) == 0 {
            self.0.store(SPARE.get(), Relaxed);
            SPARE.set(SPARE.get().checked_sub(1).expect("the model prepared too few atomics"));
        }
        WORDS.with_borrow(|words| words[self.0.load(Relaxed) - 1].clone())
    }

    #[track_caller]
    pub fn load(&self, ordering: Ordering) -> T {
        T::from_bits(self.word().load(order(ordering, Relaxed)))
    }

    #[track_caller]
    pub fn store(&self, value: T, ordering: Ordering) {
        self.word().store(value.into_bits(), order(ordering, Relaxed))
    }

    #[track_caller]
    pub fn compare_exchange(&self, old: T, new: T, ok: Ordering, not: Ordering) -> Result<T, T> {
        let (old, new) = (old.into_bits(), new.into_bits());
        let result = self.word().compare_exchange(old, new, order(ok, Relaxed), not);
        result.map(T::from_bits).map_err(T::from_bits)
    }

    updates!(swap, fetch_add, fetch_sub, fetch_and, fetch_xor);
}

/// Plain memory. Loom reports an access that nothing orders with the last write, or with its making.
#[derive(Default)]
pub struct Plain(loom::cell::UnsafeCell<u64>);

// SAFETY: that its accesses are ordered is what the models check.
unsafe impl Sync for Plain {}

impl Plain {
    pub fn read(&self) -> u64 {
        // SAFETY: loom checks that nobody writes it.
        self.0.with(|value| unsafe { *value })
    }

    pub fn write(&self, new: u64) {
        // SAFETY: loom checks that nobody else has it.
        self.0.with_mut(|value| unsafe { *value = new })
    }
}

/// Runs two threads on a value, in every schedule of up to three preemptions, and then `after`.
pub fn race<T: Send + Sync + 'static>(
    zeroed: usize,
    make: fn() -> T,
    threads: [fn(&T); 2],
    after: fn(&T),
) {
    let mut builder = loom::model::Builder::new();
    (builder.preemption_bound, builder.max_branches) = (Some(3), 5000);
    builder.check(move || {
        prepare(zeroed);
        let value = std::sync::Arc::new(make());
        let threads = threads.map(|body| {
            let value = value.clone();
            loom::thread::spawn(move || body(&value))
        });
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        after(&value);
    });
}
