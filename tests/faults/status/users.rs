//! Sockets of other users, and jobs in user namespaces.

use super::*;
use socket2::{Domain, SockAddr, Socket, Type};
use std::io::{Read, Write};

/// Listens as user 4343 under a name like a job's, and behaves as `how` says.
fn pretend(how: String) {
    // SAFETY: the call takes no pointer.
    assert_eq!(unsafe { libc::setuid(4343) }, 0);
    let address = SockAddr::unix(format!("\0collrs-{:032x}", std::process::id())).unwrap();
    let [listener, filler] =
        [(); 2].map(|()| Socket::new(Domain::UNIX, Type::STREAM, None).unwrap());
    listener.bind(&address).unwrap();
    listener.listen(if how == "full" { 0 } else { 64 }).unwrap();
    if how == "full" {
        filler.connect(&address).unwrap();
    }
    if how == "full" || how == "silent" {
        return std::mem::forget((listener, filler));
    }
    let frame = |body: &[u8]| [&(body.len() as u32).to_le_bytes(), body].concat();
    let answer = move |mut socket: Socket| -> std::io::Result<()> {
        let mut request = [0; 9];
        socket.read_exact(&mut request)?;
        // It claims to speak for every listener in its namespace.
        let table = std::fs::read_to_string("/proc/self/net/unix")?;
        let names = table.lines().filter_map(|line| line.split_once("@collrs-"));
        let names = Vec::from_iter(names.filter_map(|it| u128::from_str_radix(it.1, 16).ok()));
        let mut covers = vec![0, names.len() as u8];
        covers.extend(names.iter().flat_map(|name| name.to_be_bytes()));
        socket.write_all(&[&request[..8], &frame(&covers)].concat())?;
        if how == "endless" {
            let empty = frame(&[1, 0]).repeat(1000);
            loop {
                socket.write_all(&empty)?;
                sleep(0.001);
            }
        }
        socket.write_all(&frame(&[2]))
    };
    std::thread::spawn(move || {
        while let Ok((socket, _)) = listener.accept() {
            let _ = answer(socket);
        }
    });
}

#[test]
fn a_socket_of_another_user_neither_hides_a_job_nor_makes_one() {
    if !is_root() {
        return;
    }
    in_parallel(["covers", "endless", "silent", "full"], |how| {
        let host = Host::new("a");
        // This listener is the oldest, so it comes first.
        let pretender = Process::spawn(Some(&host), &[]);
        pretender.call(how.to_string(), pretend);
        host.sh(&format!("touch /run/collrs; mount --bind {COLLRS} /run/collrs"));
        let (code, text) = run(&host, "setpriv --reuid 4242 /run/collrs", "");
        assert!(code == if how == "full" { 1 } else { NO_JOB }, "{code} {text}");
        if how == "silent" || how == "full" {
            let (code, text) = promptly(|| run(&host, COLLRS, ""));
            assert!(code == 1 && text.contains("unknown: ") && !text.contains("no job:"), "{text}");
        }
        let _job = start_on(&host, Layout::Shm, 2, &[]);
        let (code, text) = promptly(|| run(&host, COLLRS, ""));
        assert!(code == 0 && text.contains(": 2 ranks") && !text.contains("jobs"), "{text}");
    });
}

#[test]
fn root_can_ask_a_job_in_a_user_namespace() {
    if !is_root() {
        return;
    }
    let host = Host::new("a");
    let rootless = "setpriv --reuid 4242 --regid 4242 --clear-groups unshare -Ur";
    if host.sh(&format!("{rootless} echo yes || true")).is_empty() {
        return eprintln!("SKIPPED: users may not make namespaces here");
    }
    // That user may be unable to reach the binary's folder.
    host.sh(&format!(
        "touch /run/rank; mount --bind {} /run/rank
        echo 'shift; exec {rootless} /run/rank \"$@\"' > /run/rootless",
        std::env::current_exe().unwrap().display()
    ));
    let inside = Process::spawn(Some(&host), &[]);
    let wrapper = format!("nsenter -t {} -n -m -u sh /run/rootless", inside.pid());
    let process = Process::spawn_under(&wrapper, &[]);
    process.call((), |()| std::mem::forget(Communicator::init_all(2).unwrap()));
    for words in [String::new(), process.pid().to_string()] {
        shows(&host, &words, 0, &[", user 4242): 2 ranks"]);
    }
}
