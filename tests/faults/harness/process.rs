//! A copy of this binary that runs the functions which a test sends it, one after another.
//!
//! A function travels as its distance from another, which is the same in both copies. Its argument
//! and its result travel as JSON.

use super::{Host, LIMIT, eventually, is_over_rdma};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use serde::{Serialize, de::DeserializeOwned};
use std::io::{BufRead, BufReader, Read, Write};
use std::marker::PhantomData;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::Duration;

const SERVING: &str = "FAULT_TEST_PROCESS";
const REPLY: &str = "\u{1}";

pub trait Data: Serialize + DeserializeOwned {}
impl<T: Serialize + DeserializeOwned> Data for T {}

type Adapter = unsafe fn(usize, &str) -> String;

fn origin() -> usize {
    static ORIGIN: u8 = 0;
    &raw const ORIGIN as usize
}

/// # Safety
/// `function` is the address of an `fn(A) -> T`.
unsafe fn adapter<A: Data, T: Data>(function: usize, argument: &str) -> String {
    // SAFETY: the caller's promise.
    let function = unsafe { std::mem::transmute::<usize, fn(A) -> T>(function) };
    serde_json::to_string(&function(serde_json::from_str(argument).unwrap())).unwrap()
}

#[test]
#[ignore = "the other tests start this as their ranks"]
fn serve() {
    if std::env::var_os(SERVING).is_none() {
        return;
    }
    // SAFETY: this restores what a C program has, and Rust's runtime has changed.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    for line in std::io::stdin().lines() {
        let (adapter, function, argument): (usize, usize, String) =
            serde_json::from_str(&line.unwrap()).unwrap();
        let [adapter, function] = [adapter, function].map(|offset| origin().wrapping_add(offset));
        // SAFETY: `Process::start` in the same binary gave both distances.
        let reply = unsafe { std::mem::transmute::<usize, Adapter>(adapter)(function, &argument) };
        println!("{REPLY}{reply}");
    }
}

pub struct Process {
    child: Child,
    output: Arc<Output>,
}

struct Output {
    replies: Mutex<Receiver<String>>,
    log: Arc<Mutex<String>>,
}

/// A function's result, yet to come. A process's results must be waited for in order.
#[must_use]
pub struct Pending<T>(Arc<Output>, PhantomData<T>);

fn read_lines(pipe: impl Read + Send + 'static, each: impl FnMut(String) + Send + 'static) {
    std::thread::spawn(|| BufReader::new(pipe).lines().map_while(Result::ok).for_each(each));
}

/// Has the command's process killed when the thread that starts it ends.
pub fn tie(command: &mut Command) -> &mut Command {
    // SAFETY: the hook makes one system call.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) }
}

impl Process {
    pub fn spawn(host: Option<&Host>, env: &[(&str, &str)]) -> Self {
        // This path works even on a host that hides the binary's folder.
        let mut command = Command::new("/proc/self/exe");
        host.inspect(|host| host.enter(&mut command));
        Self::launch(command, env)
    }

    /// Starts the process through a command such as `unshare --pid --fork`.
    pub fn spawn_under(wrapper: &str, env: &[(&str, &str)]) -> Self {
        let mut words = wrapper.split_whitespace();
        let mut command = Command::new(words.next().unwrap());
        command.args(words).arg(std::env::current_exe().unwrap());
        Self::launch(command, env)
    }

    fn launch(mut command: Command, env: &[(&str, &str)]) -> Self {
        let kept = ["COLLRS_TRANSPORT", "FI_", "LD_LIBRARY_PATH", "STRICT_"];
        let is_kept =
            |name: &str| is_over_rdma() && kept.iter().any(|start| name.starts_with(start));
        command
            .args(
                "--exact harness::process::serve --ignored --nocapture --test-threads 1".split(' '),
            )
            .env_clear()
            .envs(std::env::vars().filter(|(name, _)| is_kept(name)))
            .envs([(SERVING, "1"), ("PATH", &std::env::var("PATH").unwrap_or_default())])
            .envs(env.iter().copied());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = tie(&mut command).spawn().unwrap();
        let (sender, replies) = channel();
        read_lines(child.stdout.take().unwrap(), move |line| {
            line.split_once(REPLY).inspect(|(_, reply)| _ = sender.send(reply.to_string()));
        });
        let log = Arc::<Mutex<String>>::default();
        let output = Arc::new(Output { replies: replies.into(), log: log.clone() });
        read_lines(child.stderr.take().unwrap(), move |line| *log.lock() += &(line + "\n"));
        Self { child, output }
    }

    pub fn start<A: Data, T: Data>(&self, argument: A, function: fn(A) -> T) -> Pending<T> {
        let [adapter, function] = [adapter::<A, T> as Adapter as usize, function as usize]
            .map(|address| address.wrapping_sub(origin()));
        let request = (adapter, function, serde_json::to_string(&argument).unwrap());
        let line = serde_json::to_string(&request).unwrap() + "\n";
        // If the process has ended, the wait says so.
        let _ = self.child.stdin.as_ref().unwrap().write_all(line.as_bytes());
        Pending(self.output.clone(), PhantomData)
    }

    #[track_caller]
    pub fn call<A: Data, T: Data>(&self, argument: A, function: fn(A) -> T) -> T {
        self.start(argument, function).wait()
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn kill(&self) {
        self.signal(Signal::KILL);
        self.await_state('Z');
    }

    pub fn stop(&self) {
        self.signal(Signal::STOP);
        self.await_state('T');
    }

    /// Waits until every thread is in a state such as `Z`, which is that of a process that has ended.
    pub fn await_state(&self, state: char) {
        eventually(|| {
            for thread in std::fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap().flatten()
            {
                let stat = std::fs::read_to_string(thread.path().join("stat")).unwrap_or_default();
                if !stat.contains(&format!(") {state} ")) {
                    return Err(format!("not in state {state}: {stat}"));
                }
            }
            Ok(())
        });
    }

    /// What the process has written to standard error.
    pub fn log(&self) -> String {
        self.output.log.lock().clone()
    }

    /// Waits for a line of the log that has all of `parts`.
    #[track_caller]
    pub fn await_log(&self, parts: &[&str]) -> String {
        eventually(|| {
            let log = self.log();
            let found = log.lines().find(|line| parts.iter().all(|part| line.contains(part)));
            found.map(String::from).ok_or(format!("no line has {parts:?} in:\n{log:.2000}"))
        })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl<T: Data> Pending<T> {
    #[track_caller]
    fn within(&self, limit: Duration) -> Option<T> {
        match self.0.replies.lock().recv_timeout(limit) {
            Ok(reply) => Some(serde_json::from_str(&reply).unwrap()),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => {
                super::sleep(0.2);
                panic!("the process has ended:\n{}", self.0.log.lock())
            }
        }
    }

    #[track_caller]
    pub fn wait(self) -> T {
        let Some(value) = self.within(LIMIT) else { panic!("a hang:\n{}", self.0.log.lock()) };
        value
    }

    #[track_caller]
    pub fn assert_blocked(&self)
    where
        T: std::fmt::Debug,
    {
        let result = self.within(Duration::ZERO);
        assert!(result.is_none(), "the call has ended with {result:?}");
    }
}

#[track_caller]
pub fn wait_all<T: Data>(pending: Vec<Pending<T>>) -> Vec<T> {
    let mut values = Vec::new();
    for one in pending {
        values.push(one.wait());
    }
    values
}
