//! A command under test: read with a deadline, and killed if the test ends first.

use rustix::process::{Pid, Signal, kill_process};
use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

const LIMIT: Duration = Duration::from_secs(90);

/// The `collrs` command with these words as its arguments, outside any job.
pub fn collrs(words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_collrs"));
    command.args(words.split_whitespace()).env_clear();
    command.env("PATH", std::env::var_os("PATH").unwrap_or_default());
    command
}

/// Waits until `condition` holds.
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + LIMIT;
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting for: {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

pub struct Running {
    child: Child,
    stdout: Receiver<String>,
    stderr: Receiver<String>,
}

#[derive(Debug)]
pub struct End {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        Self::with_input(command, Stdio::null())
    }

    pub fn with_input(command: &mut Command, input: Stdio) -> Self {
        command.stdin(input).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap_or_else(|cause| panic!("{command:?}: {cause}"));
        let stdout = read_lines(child.stdout.take().unwrap());
        let stderr = read_lines(child.stderr.take().unwrap());
        Self { child, stdout, stderr }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    /// The next `count` lines of output, or fewer if the output ends.
    pub fn lines(&mut self, count: usize) -> Vec<String> {
        take(&self.stdout, count)
    }

    /// Waits for the command to end and for its output to close.
    pub fn finish(mut self) -> End {
        let text = |lines: Vec<String>| lines.into_iter().map(|line| line + "\n").collect();
        let mut status = None;
        eventually("the command's end", || {
            status = self.child.try_wait().unwrap();
            status.is_some()
        });
        let (stdout, stderr) = (text(self.lines(usize::MAX)), text(take(&self.stderr, usize::MAX)));
        End { code: status.unwrap().code(), stdout, stderr }
    }

    /// The rest of the output of a command that must succeed.
    pub fn succeed(self) -> String {
        let end = self.finish();
        assert_eq!(end.code, Some(0), "{}{}", end.stdout, end.stderr);
        end.stdout
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            let _ = kill_process(self.pid(), Signal::KILL);
            let _ = self.child.wait();
            self.stderr.try_iter().for_each(|line| eprintln!("{line}"));
        }
    }
}

fn read_lines(pipe: impl Read + Send + 'static) -> Receiver<String> {
    let (sender, receiver) = channel();
    let mut lines = BufReader::new(pipe).lines().map_while(Result::ok);
    std::thread::spawn(move || lines.try_for_each(|line| sender.send(line)));
    receiver
}

fn take(lines: &Receiver<String>, count: usize) -> Vec<String> {
    let next = || match lines.recv_timeout(LIMIT) {
        Err(std::sync::mpsc::RecvTimeoutError::Timeout) => panic!("the output stalled"),
        line => line.ok(),
    };
    std::iter::from_fn(next).take(count).collect()
}
