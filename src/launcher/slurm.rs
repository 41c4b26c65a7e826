//! Where rank 0 of a Slurm job step may be.

use super::address::parse_host;
use super::variables::Variables;
use crate::error::{Error, Result};
use crate::os::fork;
use std::io::Read;
use std::net::ToSocketAddrs;
use std::process::{Command, Stdio};

const MOST_NODES: usize = 1 << 16;

/// The nodes that may hold rank 0, the likeliest first. Slurm sorts a step's list, so under an
/// arbitrary distribution or in a heterogeneous job that is any of them.
pub fn candidates(env: &Variables) -> Result<Vec<String>> {
    let list = env.require("SLURM_STEP_NODELIST", "SLURM_STEP_ID")?;
    let mut nodes = expand(&list).map_err(|error| error.context("SLURM_STEP_NODELIST"))?;
    let is_arbitrary = env.get("SLURM_DISTRIBUTION").is_some_and(|it| it.starts_with("arbitrary"));
    if !is_arbitrary && !env.has_any(&["SLURM_HET_SIZE", "SLURM_PACK_SIZE"]) {
        nodes.truncate(1);
    }
    let hints = [
        "SLURM_ARBITRARY_NODELIST",
        "SLURM_JOB_NODELIST_HET_GROUP_0",
        "SLURM_JOB_NODELIST_PACK_GROUP_0",
    ];
    let hint = hints.iter().find_map(|name| expand(&env.get(name)?).ok()?.into_iter().next());
    if let Some(index) = nodes.iter().position(|node| Some(node) == hint.as_ref()) {
        nodes[..=index].rotate_right(1);
    }
    Ok(nodes)
}

/// The names in a compressed list, such as `r[1-2]n[08-11,15],login`.
pub fn expand(list: &str) -> Result<Vec<String>> {
    let mut depth = 0;
    let is_between_items = |character| {
        depth += i32::from(character == '[') - i32::from(character == ']');
        character == ',' && depth == 0
    };
    let mut names = Vec::new();
    let expanded = list.split(is_between_items).try_for_each(|item| append("", item, &mut names));
    expanded
        .map(|()| names)
        .ok_or_else(|| Error::argument(format!("{list:?} is not a list of hosts")))
}

/// Adds the names that start with `prefix` and go on as `rest` says.
fn append(prefix: &str, rest: &str, names: &mut Vec<String>) -> Option<()> {
    let Some((literal, rest)) = rest.split_once('[') else {
        names.push(parse_host(&[prefix, rest].concat()).ok().filter(|name| !name.contains(':'))?);
        return (names.len() <= MOST_NODES).then_some(());
    };
    let (ranges, rest) = rest.split_once(']').filter(|_| prefix.len() < 253)?;
    ranges.split(',').try_for_each(|range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (width, numbers) =
            (first.len().min(253), first.parse::<u32>().ok()?..=last.parse().ok()?);
        (!numbers.is_empty()).then_some(())?;
        numbers
            .into_iter()
            .try_for_each(|it| append(&format!("{prefix}{literal}{it:0width$}"), rest, names))
    })
}

/// Puts Slurm's address for a node in the place of each name that does not resolve.
pub fn make_reachable(nodes: &mut [String]) {
    fork::above_stdio(|| {
        let is_unknown = |node: &&mut String| (node.as_str(), 0).to_socket_addrs().is_err();
        let unknown: Vec<_> = nodes.iter_mut().filter(is_unknown).collect();
        let names = Vec::from_iter(unknown.iter().map(|node| node.as_str())).join(",");
        let table = if unknown.is_empty() { String::new() } else { show_nodes(&names) };
        for node in unknown {
            let field = |line: &str, name| {
                line.split(' ').find_map(|word| parse_host(word.strip_prefix(name)?).ok())
            };
            let line = table.lines().find(|line| field(line, "NodeName=").as_ref() == Some(node));
            if let Some(address) = line.and_then(|line| field(line, "NodeAddr=")) {
                *node = address;
            }
        }
    });
}

/// A line for each node, or nothing if `scontrol` is missing. The program may reap it before we do.
fn show_nodes(names: &str) -> String {
    let mut command = Command::new("scontrol");
    command.args(["--oneliner", "show", "node", "--", names]);
    let mut bytes = Vec::new();
    if let Ok(mut child) =
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()
    {
        let _ = child.stdout.take().map(|mut output| output.read_to_end(&mut bytes));
        let _ = child.wait();
    }
    String::from_utf8_lossy(&bytes).into()
}
