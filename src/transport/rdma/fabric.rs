//! An endpoint that ranks share, and the thread that serves it while none of them does.

use super::device::{Choice, Device, Place};
use super::endpoint::{Endpoint, memory_cure};
use super::library::{self, Library};
use super::message::Prefix;
use super::pool::{LARGE_PAYLOAD, MOST_BLOCKS};
use super::protocol::Protocol;
use crate::error::{Error, Result};
use crate::logging::emit;
use crate::os::fork::{self, ForkCount, PerProcess};
use crate::os::sync::Mutex;
use crate::os::{self, Poller};
use crate::wire::Name;
use rustix::event::epoll::EventFlags;
use rustix::fd::BorrowedFd;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// While ranks poll, the thread only looks this often whether they still do.
const LOOK_EVERY: Duration = Duration::from_millis(4);
/// With nothing to sleep on, it polls after an eighth of the time since anything moved: at least
/// after the first of these, and at most after the second or, while no rank sleeps, the third.
const NAPS: [Duration; 3] =
    [Duration::from_micros(50), Duration::from_millis(5), Duration::from_millis(20)];
/// A descriptor that wakes it so many times in a row for nothing is left alone for a nap.
const FALSE_ALARMS: u32 = 32;
const TRIM_EVERY: Duration = Duration::from_secs(1);
/// How long the first message may take: where the limit on locked memory may stop it, and elsewhere.
const TEST_LIMITS: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(30)];
/// `exit` may be called from a signal handler that interrupted the holder of the lock.
const LOCK_LIMIT: Duration = Duration::from_millis(100);
/// A peer that does not answer a goodbye while nothing moves for this long is stopped, or gone.
const STALL_LIMIT: Duration = Duration::from_millis(300);
const GOODBYE_LIMIT: Duration = Duration::from_secs(10);

/// For the exit hook.
static OPEN: PerProcess<Mutex<Vec<Weak<Shared>>>> = PerProcess::new();

pub struct Fabric {
    shared: ManuallyDrop<Arc<Shared>>,
    thread: Option<JoinHandle<()>>,
    fork_count: ForkCount,
    pub device: Device,
    pub address: Vec<u8>,
}

struct Shared {
    protocol: Mutex<Protocol>,
    poller: Poller,
    /// Whether a rank has polled since the thread last looked, and has not gone to sleep.
    is_polled: AtomicBool,
    /// The same for any call.
    is_used: AtomicBool,
    /// Whether the thread is waiting for the provider. Each message would then wake it.
    is_watching: AtomicBool,
    /// Whether the program has closed 0, 1 or 2, which a provider's next socket would then get.
    lacks_stdio: AtomicBool,
    is_closing: AtomicBool,
}

fn lacks_stdio() -> bool {
    // SAFETY: the command only reads flags, and refuses a closed descriptor.
    (0..3).any(|descriptor| unsafe { libc::fcntl(descriptor, libc::F_GETFD) } < 0)
}

/// Fails unless there are descriptors for an endpoint, as libfabric's own error would hide that cause.
fn check_descriptors() -> Result<()> {
    let pollers = (0..8).map(|_| Poller::new()).collect::<std::result::Result<Vec<_>, _>>();
    pollers.map(drop).map_err(|error| Error::system("open descriptors for libfabric", error))
}

impl Fabric {
    pub fn open(process: Name, place: &Place) -> Result<Self> {
        check_descriptors()?;
        let protocol = library::guarded(|| {
            let library = Library::load()?;
            let choice = Choice::make(library, place, Prefix::BYTES + LARGE_PAYLOAD)?;
            let may_lack_memory = !choice.device.is_software() && memory_cure().is_some();
            let mut protocol =
                Protocol::new(process, Endpoint::open(library, choice, MOST_BLOCKS)?)?;
            protocol.test(TEST_LIMITS[usize::from(!may_lack_memory)]).map(|()| protocol)
        })?;
        let endpoint = &protocol.queues.endpoint;
        emit!(Info, "data goes through {}", endpoint.title());
        let (device, address) = (endpoint.device().clone(), endpoint.address.clone());
        let poller = Poller::new().map_err(|error| Error::system("create a poller", error))?;
        let (is_polled, is_used, is_watching, is_closing) = Default::default();
        let (protocol, lacks_stdio) = (Mutex::new(protocol), lacks_stdio().into());
        let shared = Arc::new(Shared {
            protocol,
            poller,
            is_polled,
            is_used,
            is_watching,
            lacks_stdio,
            is_closing,
        });
        let mut worker = Worker { shared: shared.clone(), moved: Instant::now(), false_alarms: 0 };
        let thread = Some(os::spawn("collrs-fabric", move || worker.run())?);
        // This runs before libfabric's destructor, which frees what the endpoint uses.
        os::at_exit(prepare_to_exit);
        let mut open = OPEN.get().lock();
        open.retain(|shared| shared.strong_count() > 0);
        open.push(Arc::downgrade(&shared));
        Ok(Self {
            shared: ManuallyDrop::new(shared),
            thread,
            fork_count: ForkCount::now(),
            device,
            address,
        })
    }

    pub fn is_inherited(&self) -> bool {
        self.fork_count.is_inherited()
    }

    /// Runs `action` for a rank that is awake.
    #[inline]
    pub fn with<T>(&self, action: impl FnOnce(&mut Protocol) -> T) -> T {
        let shared = &**self.shared;
        shared.with(|protocol| {
            let polls = protocol.polls;
            let result = action(protocol);
            if protocol.polls != polls {
                shared.is_polled.store(true, Relaxed);
            }
            // A new send may need progress that the descriptor does not show.
            shared.is_used.store(true, Relaxed);
            if shared.is_watching.load(Relaxed) {
                shared.is_watching.store(false, Relaxed);
                shared.poller.nudge();
            }
            result
        })
    }

    /// Has the thread take over from a rank that goes to sleep.
    pub fn hand_over(&self) {
        self.shared.is_polled.store(false, Relaxed);
        self.shared.is_used.store(false, Relaxed);
        self.shared.poller.nudge();
    }

    /// Looks again at which of 0, 1 and 2 the program has open.
    pub fn check_stdio(&self) {
        self.shared.lacks_stdio.fetch_or(lacks_stdio(), Relaxed);
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        if self.is_inherited() {
            return std::mem::forget(self.thread.take());
        }
        self.shared.is_closing.store(true, Relaxed);
        self.shared.poller.nudge();
        self.thread.take().map(JoinHandle::join);
        self.shared.finish();
        // SAFETY: this is its one drop.
        let shared = unsafe { ManuallyDrop::take(&mut self.shared) };
        // An exit waits for the endpoint to close. After that, libfabric may have been torn down.
        let _open = OPEN.get().lock();
        if IS_EXITING.load(Relaxed) { std::mem::forget(shared) } else { drop(shared) }
    }
}

static IS_EXITING: AtomicBool = AtomicBool::new(false);

extern "C" fn prepare_to_exit() {
    IS_EXITING.store(true, Relaxed);
    let open = OPEN.existing().and_then(|open| open.try_lock_for(LOCK_LIMIT));
    for shared in open.iter().flat_map(|open| open.iter()).filter_map(Weak::upgrade) {
        shared.finish();
        std::mem::forget(shared);
    }
}

impl Shared {
    #[inline]
    fn with<T>(&self, action: impl FnOnce(&mut Protocol) -> T) -> T {
        match self.lacks_stdio.load(Relaxed) {
            true => fork::above_stdio(|| action(&mut self.protocol.lock())),
            false => action(&mut self.protocol.lock()),
        }
    }

    /// Waits until the peers have what was sent to them, and then makes no more calls to libfabric.
    fn finish(&self) {
        let Some(mut protocol) = self.protocol.try_lock_for(LOCK_LIMIT) else { return };

        let (start, mut moved) = (Instant::now(), Instant::now());
        loop {
            let is_owing = protocol.say_goodbye();
            if protocol.poll() {
                moved = Instant::now();
            } else if is_owing {
                std::thread::sleep(moved.elapsed() / 8);
            } else {
                break;
            }
            if moved.elapsed() > STALL_LIMIT || start.elapsed() > GOODBYE_LIMIT {
                break;
            }
        }
        protocol.fail("this process is exiting".into());
    }
}

/// The fabric's thread.
struct Worker {
    shared: Arc<Shared>,
    /// When anything last completed, or a rank last polled.
    moved: Instant,
    false_alarms: u32,
}

impl Worker {
    fn run(&mut self) {
        let shared = self.shared.clone();
        while !shared.is_closing.load(Relaxed) {
            let until = if shared.is_polled.swap(false, Relaxed) {
                (self.moved, self.false_alarms) = (Instant::now(), 0);
                Some(self.moved + LOOK_EVERY)
            } else {
                let turn =
                    catch_unwind(AssertUnwindSafe(|| shared.with(|protocol| self.turn(protocol))));
                turn.unwrap_or_else(|panic| {
                    let why = format!("the fabric's thread failed: {}", Error::from_panic(&*panic));
                    shared.protocol.lock().fail(why);
                    None
                })
            };
            if until.is_none_or(|until| until > Instant::now()) {
                shared.poller.wait(until);
            }
            shared.is_watching.store(false, Relaxed);
        }
    }

    /// Makes progress, and gives the time at which to do so again, unless the poller says so sooner.
    fn turn(&mut self, protocol: &mut Protocol) -> Option<Instant> {
        let (sleepers, has_moved) = (protocol.sleepers.len(), protocol.poll());
        let now = Instant::now();
        if has_moved {
            (self.moved, self.false_alarms) = (now, 0);
            // The last sleeper has been woken, and reads the rest itself.
            let has_woken = sleepers > 0 && protocol.sleepers.is_empty();
            return Some(if has_woken { now + LOOK_EVERY } else { now });
        } else if protocol.failure.is_some() {
            return None;
        }
        if self.shared.is_used.swap(false, Relaxed) && sleepers == 0 {
            // A rank that only sends would otherwise wake this thread with every call.
            self.moved = now;
            return Some(now + LOOK_EVERY / 4);
        }
        let longest = NAPS[if sleepers > 0 { 1 } else { 2 }];
        let nap = now + ((now - self.moved) / 8).clamp(NAPS[0], longest);
        let queues = &mut protocol.queues;
        let chores = [
            queues.next_try().map(|at| at.max(now + NAPS[0])),
            queues.trim().then_some(now + TRIM_EVERY),
        ];
        self.false_alarms += 1;
        let descriptor = queues.endpoint.descriptor;
        let until = match descriptor {
            // rxm looks at new connections only every 10 ms, and its descriptor stays readable until then.
            Some(_) if self.false_alarms > FALSE_ALARMS => {
                self.false_alarms = FALSE_ALARMS - 2;
                Some(nap.min(now + NAPS[1]))
            }
            Some(descriptor) if queues.endpoint.may_wait() => {
                // SAFETY: it is open as long as the endpoint.
                let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
                // Work that a timer of the provider brings due does not show on the descriptor.
                let longest = now + (now - self.moved).clamp(NAPS[2], TRIM_EVERY);
                Some(
                    self.shared.poller.arm(descriptor, 1, EventFlags::IN).map_or(nap, |()| longest),
                )
            }
            Some(_) => Some(now),
            None => Some(nap),
        };
        self.shared.is_watching.store(true, Relaxed);
        chores.into_iter().chain([until]).flatten().min()
    }
}
