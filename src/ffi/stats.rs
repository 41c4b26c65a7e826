//! Statistics: queries on a communicator, and snapshots that the caller owns.

use super::handle::{Table, Use};
use super::registry::Comm;
use super::result::guard;
use super::{collrsComm_t, collrsResult_t, group, required};
use crate::{Error, Result, Statistics};
use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::OnceLock;

/// The built-in statistics over all operations and peers. Start from `COLLRS_STATS_INITIALIZER`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct collrsStats_t {
    /// The size of the caller's struct. Nothing beyond it is written, and fields that the library
    /// does not know are left alone.
    pub size: usize,
    /// Finished calls: collectives, sends and receives.
    pub calls: u64,
    /// Messages with payload that were sent to other ranks.
    pub messagesSent: u64,
    /// Their payload.
    pub bytesSent: u64,
    /// Messages with payload that were received from other ranks.
    pub messagesReceived: u64,
    /// Their payload.
    pub bytesReceived: u64,
    /// The part of `bytesSent` that went through shared memory.
    pub shmBytesSent: u64,
    /// The part of `bytesReceived` that came through shared memory.
    pub shmBytesReceived: u64,
    /// The part of `bytesSent` that went over TCP. RDMA's is the statistic `rdma-payload-send`.
    pub tcpBytesSent: u64,
    /// The part of `bytesReceived` that came over TCP.
    pub tcpBytesReceived: u64,
    /// Waits for peers that were sampled.
    pub waits: u64,
    /// The time spent waiting, from those samples.
    pub waitNanoseconds: u64,
}

/// One statistic: a series of values. Start from `COLLRS_STATISTIC_INITIALIZER`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct collrsStatistic_t {
    /// The size of the caller's struct. Nothing beyond it is written.
    pub size: usize,
    /// How many values there were.
    pub count: u64,
    /// Their sum.
    pub value: u64,
    /// The greatest of them.
    pub max: u64,
}

/// What a snapshot's handle points to, as far as C knows.
pub struct collrsSnapshot {}

/// A copy of statistics that never changes. It, and the strings that it gives, are valid until
/// `collrsSnapshotDestroy`, even after the communicator has gone. Any thread may use it.
pub type collrsSnapshot_t = *mut collrsSnapshot;

const CAPACITY: usize = 1 << 16;

static SNAPSHOTS: Table<Snapshot, CAPACITY> = Table::new();

#[derive(Default)]
struct Snapshot {
    statistics: Statistics,
    names: OnceLock<Names>,
    report: OnceLock<CString>,
    json: OnceLock<CString>,
}

struct Names {
    _strings: Vec<CString>,
    pointers: Vec<*const c_char>,
}

// SAFETY: the pointers lead into the strings beside them, and neither changes.
unsafe impl Send for Names {}
// SAFETY: as above.
unsafe impl Sync for Names {}

fn c_string(text: impl Into<Vec<u8>>) -> CString {
    CString::new(text).expect("no name holds a NUL")
}

impl Snapshot {
    fn find(handle: collrsSnapshot_t) -> Result<Use<'static, Self, CAPACITY>> {
        required(handle, "snapshot")?;
        SNAPSHOTS.get(handle.addr() as u64).ok_or_else(|| {
            Error::argument(format!("snapshot {handle:p} was destroyed, or is not a snapshot"))
        })
    }

    /// Stores the handle of a new snapshot in `*out`, or null after an error.
    ///
    /// # Safety
    /// `out` is null or writable.
    unsafe fn make(
        out: *mut collrsSnapshot_t,
        statistics: impl FnOnce() -> Result<Statistics>,
    ) -> Result<()> {
        let out = required(out, "snapshot")?;
        let handle = statistics().and_then(|statistics| {
            let made =
                SNAPSHOTS.insert(Self { statistics, ..Self::default() }).ok_or_else(|| {
                    Error::usage(format!(
                        "this process already has {CAPACITY} snapshots; destroy some"
                    ))
                })?;
            Ok(made.handle() as usize)
        });
        // SAFETY: the pointer is not null.
        unsafe { out.write(std::ptr::without_provenance_mut(*handle.as_ref().unwrap_or(&0))) };
        handle.map(drop)
    }
}

/// Copies the fields of `value` that the caller's struct has, all but its size.
///
/// # Safety
/// `T` is a `usize` and then `u64`s. `out` is null, or starts with its size and is writable that far.
unsafe fn fill<T>(out: *mut T, name: &str, initializer: &str, value: T) -> Result<()> {
    const FIELD: usize = size_of::<u64>();
    let out = required(out, name)?.as_ptr().cast::<u8>();
    // SAFETY: every version of the struct starts with its size.
    let size = unsafe { out.cast::<usize>().read() };
    if size < 2 * FIELD || !size.is_multiple_of(FIELD) {
        return Err(Error::argument(format!("{name}->size is {size}; start from {initializer}")));
    }
    let (from, known) = ((&raw const value).cast::<u8>(), size.min(size_of::<T>()));
    // SAFETY: both structs have at least `known` bytes.
    unsafe { out.add(FIELD).copy_from(from.add(FIELD), known - FIELD) };
    Ok(())
}

/// # Safety
/// `name` is null or a C string.
unsafe fn text<'a>(name: *const c_char) -> Result<&'a str> {
    required(name.cast_mut(), "name")?;
    // SAFETY: it is not null.
    let name = unsafe { CStr::from_ptr(name) };
    name.to_str().map_err(|_| Error::argument(format!("name {name:?} is not UTF-8")))
}

/// # Safety
/// As for [`fill`].
unsafe fn fill_totals(statistics: &Statistics, out: *mut collrsStats_t) -> Result<()> {
    let totals = statistics.totals();
    let stats = collrsStats_t {
        size: 0,
        calls: totals.calls.count,
        messagesSent: totals.sent.count,
        bytesSent: totals.sent.value,
        messagesReceived: totals.received.count,
        bytesReceived: totals.received.value,
        shmBytesSent: totals.shm_sent.value,
        shmBytesReceived: totals.shm_received.value,
        tcpBytesSent: totals.tcp_sent.value,
        tcpBytesReceived: totals.tcp_received.value,
        waits: totals.wait.count,
        waitNanoseconds: totals.wait.value,
    };
    // SAFETY: passed on.
    unsafe { fill(out, "stats", "COLLRS_STATS_INITIALIZER", stats) }
}

/// # Safety
/// As for [`text`] and [`fill`].
unsafe fn fill_one(
    statistics: &Statistics,
    name: *const c_char,
    out: *mut collrsStatistic_t,
) -> Result<()> {
    // SAFETY: passed on.
    let name = unsafe { text(name) }?;
    let crate::Statistic { count, value, max } = statistics.get(name).ok_or_else(|| {
        Error::argument(format!(
            "no statistic is called {name:?}; collrsSnapshotGetNames lists them"
        ))
    })?;
    let statistic = collrsStatistic_t { size: 0, count, value, max };
    // SAFETY: passed on.
    unsafe { fill(out, "statistic", "COLLRS_STATISTIC_INITIALIZER", statistic) }
}

/// Stores this rank's totals in `*stats`. Like every query of statistics, it may come from any
/// thread, during a call, and after a failure. A call is counted when it has finished.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsCommGetStats(
    comm: collrsComm_t,
    stats: *mut collrsStats_t,
) -> collrsResult_t {
    // SAFETY: the caller's pointer is valid if it is not null.
    guard("collrsCommGetStats", || unsafe {
        fill_totals(&Comm::find(comm)?.inner.statistics()?, stats)
    })
}

/// Stores this rank's statistic `name`, such as "allreduce-payload-send", in `*statistic`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsCommGetStatistic(
    comm: collrsComm_t,
    name: *const c_char,
    statistic: *mut collrsStatistic_t,
) -> collrsResult_t {
    guard("collrsCommGetStatistic", || {
        let statistics = Comm::find(comm)?.inner.statistics()?;
        // SAFETY: the caller's pointers are valid if they are not null.
        unsafe { fill_one(&statistics, name, statistic) }
    })
}

/// Adds one `value` to a statistic of the caller's own, which begins at its first use. `name` is 1
/// to 255 bytes of UTF-8, and not that of a built-in statistic. Any thread may call this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsCommAddStatistic(
    comm: collrsComm_t,
    name: *const c_char,
    value: u64,
) -> collrsResult_t {
    guard("collrsCommAddStatistic", || {
        // SAFETY: the caller's pointer is valid if it is not null.
        Comm::find(comm)?.inner.add_statistic(unsafe { text(name) }?, value)
    })
}

/// Zeroes this rank's statistics. Their names stay. Any thread may call this.
#[unsafe(no_mangle)]
pub extern "C" fn collrsCommResetStats(comm: collrsComm_t) -> collrsResult_t {
    guard("collrsCommResetStats", || Comm::find(comm)?.inner.reset_statistics())
}

/// Switches this rank's counting, and its timeline, off if `on` is 0 and otherwise on. It starts
/// on. Any thread may call this.
#[unsafe(no_mangle)]
pub extern "C" fn collrsCommEnableStats(comm: collrsComm_t, on: c_int) -> collrsResult_t {
    guard("collrsCommEnableStats", || Comm::find(comm)?.inner.enable_statistics(on != 0))
}

/// Stores a new snapshot of this rank's statistics in `*snapshot`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsCommSnapshotStats(
    comm: collrsComm_t,
    snapshot: *mut collrsSnapshot_t,
) -> collrsResult_t {
    guard("collrsCommSnapshotStats", || {
        // SAFETY: the caller's pointer is valid if it is not null.
        unsafe { Snapshot::make(snapshot, || Comm::find(comm)?.inner.statistics()) }
    })
}

/// Stores a new snapshot of all ranks' statistics in `*snapshot`: under each name that any rank
/// has, the sums and the largest max. It is a collective, and is refused in a group; a thread that
/// drives several ranks uses `collrsSnapshotMerge`. Each rank's own statistics stay its own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsCommMergeStats(
    comm: collrsComm_t,
    snapshot: *mut collrsSnapshot_t,
) -> collrsResult_t {
    let merge = || {
        let comm = Comm::ready(comm)?;
        if group::is_open() {
            return Err(Error::usage(
                "statistics cannot be merged in a group; end the group first",
            ));
        }
        comm.inner.merged_statistics()
    };
    // SAFETY: the caller's pointer is valid if it is not null.
    guard("collrsCommMergeStats", || unsafe { Snapshot::make(snapshot, merge) })
}

/// Stores in `*snapshot` a new one that merges the `count` snapshots in `parts`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsSnapshotMerge(
    parts: *const collrsSnapshot_t,
    count: usize,
    snapshot: *mut collrsSnapshot_t,
) -> collrsResult_t {
    let merge = || {
        let mut merged = Statistics::default();
        for index in 0..count {
            // SAFETY: the caller's array has `count` handles if it is not null.
            let part = unsafe { required(parts.cast_mut(), "parts")?.add(index).read() };
            merged.merge(&Snapshot::find(part)?.statistics);
        }
        Ok(merged)
    };
    // SAFETY: the caller's pointer is valid if it is not null.
    guard("collrsSnapshotMerge", || unsafe { Snapshot::make(snapshot, merge) })
}

/// Stores the snapshot's totals in `*stats`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsSnapshotGetStats(
    snapshot: collrsSnapshot_t,
    stats: *mut collrsStats_t,
) -> collrsResult_t {
    guard("collrsSnapshotGetStats", || {
        // SAFETY: the caller's pointer is valid if it is not null.
        unsafe { fill_totals(&Snapshot::find(snapshot)?.statistics, stats) }
    })
}

/// Stores the snapshot's statistic `name` in `*statistic`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsSnapshotGetStatistic(
    snapshot: collrsSnapshot_t,
    name: *const c_char,
    statistic: *mut collrsStatistic_t,
) -> collrsResult_t {
    guard("collrsSnapshotGetStatistic", || {
        // SAFETY: the caller's pointers are valid if they are not null.
        unsafe { fill_one(&Snapshot::find(snapshot)?.statistics, name, statistic) }
    })
}

/// Stores in `*names` an array of all the snapshot's names, sorted, and its length in `*count`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsSnapshotGetNames(
    snapshot: collrsSnapshot_t,
    names: *mut *const *const c_char,
    count: *mut usize,
) -> collrsResult_t {
    guard("collrsSnapshotGetNames", || {
        let snapshot = Snapshot::find(snapshot)?;
        let (names, count) = (required(names, "names")?, required(count, "count")?);
        let Names { pointers, .. } = snapshot.names.get_or_init(|| {
            let strings: Vec<_> = snapshot.statistics.iter().map(|it| c_string(it.0)).collect();
            Names {
                pointers: strings.iter().map(|name| name.as_ptr()).collect(),
                _strings: strings,
            }
        });
        // SAFETY: the caller's pointers are valid if they are not null.
        unsafe {
            names.write(pointers.as_ptr());
            count.write(pointers.len());
        }
        Ok(())
    })
}

/// Stores in `*report` the snapshot as tables with units, for people to read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsSnapshotGetReport(
    snapshot: collrsSnapshot_t,
    report: *mut *const c_char,
) -> collrsResult_t {
    guard("collrsSnapshotGetReport", || {
        let snapshot = Snapshot::find(snapshot)?;
        let text = snapshot.report.get_or_init(|| c_string(snapshot.statistics.to_string()));
        // SAFETY: the caller's pointer is valid if it is not null.
        unsafe { required(report, "report")?.write(text.as_ptr()) };
        Ok(())
    })
}

/// Stores in `*json` the snapshot as `{"version": 1, "statistics": {NAME: {"count", "value",
/// "max"}}}`, with exact integers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn collrsSnapshotGetJson(
    snapshot: collrsSnapshot_t,
    json: *mut *const c_char,
) -> collrsResult_t {
    guard("collrsSnapshotGetJson", || {
        let snapshot = Snapshot::find(snapshot)?;
        let text = snapshot.json.get_or_init(|| c_string(snapshot.statistics.to_json()));
        // SAFETY: the caller's pointer is valid if it is not null.
        unsafe { required(json, "json")?.write(text.as_ptr()) };
        Ok(())
    })
}

/// Frees a snapshot and its strings. NULL is accepted.
#[unsafe(no_mangle)]
pub extern "C" fn collrsSnapshotDestroy(snapshot: collrsSnapshot_t) -> collrsResult_t {
    guard("collrsSnapshotDestroy", || {
        if !snapshot.is_null() {
            Snapshot::find(snapshot)?.close();
        }
        Ok(())
    })
}
