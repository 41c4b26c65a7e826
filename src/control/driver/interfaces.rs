//! Which of this host's addresses to offer to other hosts.

use crate::config::{Family, Settings};
use crate::error::{Error, Result};
use crate::os::{file, fork, net};
use std::net::IpAddr;

/// More would only make a failing connection take longer.
const MOST_ADDRESSES: usize = 16;

pub struct Interface {
    pub name: String,
    pub address: IpAddr,
}

/// Every address of an interface that is up. An IPv6 link-local one means nothing to another host.
pub fn all() -> Result<Vec<Interface>> {
    use if_addrs::IfOperStatus::{Down, LowerLayerDown, NotPresent};
    let found = fork::above_stdio(if_addrs::get_if_addrs)
        .map_err(|error| Error::system("list the interfaces", error))?;
    let usable = found
        .into_iter()
        .filter(|found| !matches!(found.oper_status, Down | LowerLayerDown | NotPresent))
        .filter(|found| !(found.ip().is_ipv6() && found.is_link_local()))
        .map(|found| Interface { address: found.ip(), name: found.name });
    Ok(usable.collect())
}

pub fn is_local(address: IpAddr, interfaces: &[Interface]) -> bool {
    address.is_loopback() || interfaces.iter().any(|interface| interface.address == address)
}

/// The addresses to offer, best first, under `COLLRS_SOCKET_IFNAME`. Loopback is not among them.
pub fn offered(filter: Option<&str>) -> Result<Vec<Interface>> {
    match all() {
        // A sandbox may forbid the question. Ranks on one host need no address.
        Err(_) if filter.is_none() && net::has_spare_descriptor() => Ok(Vec::new()),
        found => select(found?, filter),
    }
}

fn select(mut interfaces: Vec<Interface>, filter: Option<&str>) -> Result<Vec<Interface>> {
    if let Some(filter) = filter {
        let mut names: Vec<_> = interfaces.iter().map(|interface| interface.name.clone()).collect();
        names.dedup();
        interfaces.retain(|interface| position(filter, &interface.name).is_some());
        if interfaces.is_empty() {
            return Err(Error::argument(format!(
                "COLLRS_SOCKET_IFNAME (or NCCL_SOCKET_IFNAME) is {filter:?}, which selects none of \
                 this host's interfaces: {}",
                names.join(", ")
            )));
        }
    }
    interfaces.retain(|interface| !interface.address.is_loopback());
    interfaces.sort_by_key(|Interface { name, address }| {
        let bridge =
            ["docker", "virbr", "br-", "cni"].iter().any(|prefix| name.starts_with(prefix));
        (
            filter.and_then(|filter| position(filter, name)),
            bridge,
            !name.starts_with("ib"),
            address.is_ipv6(),
        )
    });
    interfaces.truncate(MOST_ADDRESSES);
    Ok(interfaces)
}

/// [`offered`], narrowed to the addresses of `COLLRS_SOCKET_FAMILY`.
pub fn offered_under(settings: &Settings) -> Result<Vec<Interface>> {
    narrow(offered(settings.socket_ifname.as_deref())?, settings.socket_family)
}

fn narrow(mut interfaces: Vec<Interface>, family: Option<Family>) -> Result<Vec<Interface>> {
    let Some(family) = family.filter(|_| !interfaces.is_empty()) else { return Ok(interfaces) };
    interfaces.retain(|interface| interface.address.is_ipv6() == (family == Family::IPv6));
    if interfaces.is_empty() {
        return Err(Error::argument(format!(
            "COLLRS_SOCKET_FAMILY (or NCCL_SOCKET_FAMILY) asks for {family:?}, and no selected \
             interface has such an address"
        )));
    }
    Ok(interfaces)
}

/// NCCL's syntax: prefixes, which a leading `^` excludes and a leading `=` makes whole names.
/// Gives the place in the list of the entry that selects `name`.
fn position(filter: &str, name: &str) -> Option<usize> {
    let (exclude, list) = filter.strip_prefix('^').map_or((false, filter), |list| (true, list));
    let (exact, list) = list.strip_prefix('=').map_or((false, list), |list| (true, list));
    let mut entries = list.split(',').map(str::trim).filter(|entry| !entry.is_empty());
    let found =
        entries.position(|entry| if exact { name == entry } else { name.starts_with(entry) });
    if exclude { found.is_none().then_some(0) } else { found }
}

impl Interface {
    /// In bytes a second, if the driver says.
    pub fn speed(&self) -> Option<u64> {
        let text = file::read_to_string(format!("/sys/class/net/{}/speed", self.name)).ok()?;
        text.trim()
            .parse::<u32>()
            .ok()
            .filter(|&mbit| mbit > 0)
            .map(|mbit| u64::from(mbit) * 125_000)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(filter: Option<&str>) -> Result<Vec<String>> {
        let host = ["lo", "docker0", "eth0", "eth10", "eth1", "ib0"].into_iter().enumerate().map(
            |(index, name)| {
                let address = if name == "lo" { [127, 0, 0, 1] } else { [192, 0, 2, index as u8] };
                Interface { name: name.into(), address: address.into() }
            },
        );
        Ok(select(host.collect(), filter)?.into_iter().map(|interface| interface.name).collect())
    }

    #[test]
    fn a_family_keeps_its_own_addresses() {
        let kept = |addresses: &[&str], family| -> Result<Vec<String>> {
            let interface =
                |text: &&str| Interface { name: "eth0".into(), address: text.parse().unwrap() };
            let kept = narrow(addresses.iter().map(interface).collect(), family)?;
            Ok(kept.iter().map(|interface| interface.address.to_string()).collect())
        };
        let both = ["192.0.2.1", "2001:db8::1"];
        assert_eq!(kept(&both, None).unwrap(), both);
        assert_eq!(kept(&both, Some(Family::IPv4)).unwrap(), both[..1]);
        assert_eq!(kept(&both, Some(Family::IPv6)).unwrap(), both[1..]);
        assert!(kept(&both[..1], Some(Family::IPv6)).unwrap_err().to_string().contains("IPv6"));
        assert!(kept(&[], Some(Family::IPv6)).unwrap().is_empty());
    }

    #[test]
    fn filters_follow_nccl() {
        assert_eq!(names(None).unwrap(), ["ib0", "eth0", "eth10", "eth1", "docker0"]);
        assert_eq!(names(Some("eth1,ib")).unwrap(), ["eth10", "eth1", "ib0"]);
        assert_eq!(names(Some("=eth1")).unwrap(), ["eth1"]);
        assert_eq!(names(Some("^eth,docker")).unwrap(), ["ib0"]);
        assert_eq!(names(Some("^=eth1,ib0,docker")).unwrap(), ["eth0", "eth10", "docker0"]);
        assert!(names(Some("lo")).unwrap().is_empty());
        assert!(names(Some("wlan")).unwrap_err().to_string().contains("eth10"));
    }
}
