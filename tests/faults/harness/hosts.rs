//! Hosts made of namespaces. They reach each other, and nothing else.

use super::process::tie;
use super::{Job, eventually};
use rustix::fd::{AsFd, OwnedFd};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use rustix::thread::{ThreadNameSpaceType, move_into_thread_name_spaces};
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

/// Says that a test cannot run here. In CI that is a failure.
pub fn skip(needs: &str) {
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    assert!(std::env::var("CI").as_deref() != Ok("true"), "{test} needs {needs}");
    // Unlike `eprintln`, this is not captured.
    let _ = writeln!(std::io::stderr(), "SKIPPED {test}: it needs {needs}");
}

/// Whether namespaces can be made. If not, the test is reported as skipped.
pub fn is_root() -> bool {
    let works = Command::new("unshare").args(["--net", "true"]).output();
    let works = works.is_ok_and(|end| end.status.success());
    if !works {
        skip("root, to make namespaces");
    }
    works
}

/// Its own network, name, mounts and IPC. Names are looked up in its own `/etc/hosts` alone.
pub struct Host {
    pub name: String,
    holder: Child,
    namespaces: OwnedFd,
}

impl Host {
    pub fn new(name: &str) -> Self {
        let mut command = Command::new("unshare");
        command.args(["--net", "--uts", "--mount", "--ipc", "sh", "-c", "echo; exec cat"]);
        let mut holder =
            tie(&mut command).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        holder.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        let namespaces = pidfd_open(Pid::from_child(&holder), PidfdFlags::empty()).unwrap();
        let host = Self { name: name.into(), holder, namespaces };
        host.sh(&format!(
            "echo {name} > /proc/sys/kernel/hostname
            ip link set lo up
            mount -t tmpfs none /run
            echo 'hosts: files' > /run/nsswitch.conf
            echo '127.0.0.1 localhost' > /run/hosts
            mount --bind /run/nsswitch.conf /etc/nsswitch.conf
            mount --bind /run/hosts /etc/hosts"
        ));
        host
    }

    pub(super) fn enter(&self, command: &mut Command) {
        use ThreadNameSpaceType as Type;
        let namespaces = self.namespaces.try_clone().unwrap();
        let kinds = Type::NETWORK
            | Type::HOST_NAME_AND_NIS_DOMAIN_NAME
            | Type::MOUNT
            | Type::INTER_PROCESS_COMMUNICATION;
        // SAFETY: the hook makes one system call.
        unsafe {
            command.pre_exec(move || Ok(move_into_thread_name_spaces(namespaces.as_fd(), kinds)?))
        };
    }

    /// Runs a script on this host, and gives its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let mut command = Command::new("sh");
        self.enter(command.args(["-ec", script]));
        let end = command.output().unwrap();
        assert!(end.status.success(), "{script}\n{}", String::from_utf8_lossy(&end.stderr));
        String::from_utf8(end.stdout).unwrap()
    }

    /// Drops the arriving packets that match an nftables rule.
    pub fn drop_input(&self, rule: &str) {
        self.sh(&format!(
            "nft 'add table inet test
            add chain inet test input {{ type filter hook input priority 0; }}
            add rule inet test input {rule} drop'"
        ));
    }

    /// The bytes that an interface has sent.
    pub fn sent(&self, interface: &str) -> u64 {
        let table = std::fs::read_to_string(format!("/proc/{}/net/dev", self.holder.id())).unwrap();
        let row = table.lines().find_map(|line| line.trim().strip_prefix(&format!("{interface}:")));
        row.unwrap().split_whitespace().nth(8).unwrap().parse().unwrap()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = self.holder.kill();
        let _ = self.holder.wait();
    }
}

/// Hosts, joined by veth pairs to bridges in a namespace of their own.
pub struct Lan {
    pub hosts: Vec<Host>,
    pub switch: Host,
}

impl Lan {
    /// Each host is a name, and the addresses of its `eth0`.
    pub fn new(hosts: &[(&str, &str)]) -> Self {
        let lan = Self {
            hosts: hosts.iter().map(|(name, _)| Host::new(name)).collect(),
            switch: Host::new("switch"),
        };
        lan.connect("eth0", &hosts.iter().map(|host| host.1).collect::<Vec<_>>());
        lan
    }

    /// Hosts `a`, `b`, ... at 192.0.2.1, 192.0.2.2, ...
    pub fn ipv4(count: usize) -> Self {
        Self::new(&[("a", "192.0.2.1/24"), ("b", "192.0.2.2/24"), ("c", "192.0.2.3/24")][..count])
    }

    /// Gives the first hosts one more interface each, on a new bridge.
    pub fn connect(&self, interface: &str, addresses: &[&str]) {
        let mut script = format!("ip link add name {interface} up type bridge mcast_snooping 0\n");
        for (index, host) in self.hosts.iter().enumerate().take(addresses.len()) {
            let (port, pid) = (format!("{interface}-{index}"), host.holder.id());
            script += &format!(
                "ip link add name {port} type veth peer name {interface} netns {pid}
                ip link set dev {port} master {interface} up\n"
            );
        }
        self.switch.sh(&script);
        for (host, addresses) in self.hosts.iter().zip(addresses) {
            let add = |address: &str| {
                let at_once = if address.contains(':') { "nodad" } else { "" };
                format!("ip address add {address} dev {interface} {at_once}\n")
            };
            let script: String = addresses.split_whitespace().map(add).collect();
            host.sh(&format!("{script}ip link set dev {interface} up"));
        }
        // The kernel notes a carrier up to a second late.
        for host in self.hosts.iter().take(addresses.len()) {
            eventually(|| {
                let state = host.sh(&format!("ip link show dev {interface}"));
                state.contains("state UP").then_some(()).ok_or(state)
            });
        }
        eventually(|| {
            let ports = self.switch.sh(&format!("ip -details link show master {interface}"));
            (ports.matches("state forwarding").count() == addresses.len())
                .then_some(())
                .ok_or(ports)
        });
    }

    /// So many consecutive ranks on each host. They have not joined yet.
    pub fn job(&self, ranks: &[usize], env: &[(&str, &str)]) -> Job {
        let hosts = self.hosts.iter().zip(ranks);
        Job::spawn_on(hosts.flat_map(|(host, count)| std::iter::repeat_n(host, *count)), env)
    }
}
