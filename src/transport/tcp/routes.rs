//! Which further connections to make to a peer that exchanges much data.
//!
//! After 1 MiB of large messages, two processes make three more. Each interface that both offer
//! gets one, paired as the routing table says or else by subnet, and one that does not answer is
//! left out. The rest repeat a route. They carry data only while one connection is held back by the
//! path, as on a long link or under a limit for each flow.

use super::chunk::{MOST_CONNECTIONS, PRIMARY};
use crate::transport::Route;
use std::net::IpAddr;

/// The leading bits that two addresses have in common.
fn closeness(left: IpAddr, right: IpAddr) -> u32 {
    match (left, right) {
        (IpAddr::V4(left), IpAddr::V4(right)) => (left.to_bits() ^ right.to_bits()).leading_zeros(),
        (IpAddr::V6(left), IpAddr::V6(right)) => {
            (left.to_bits() ^ right.to_bits()).leading_zeros() / 4
        }
        _ => 0,
    }
}

/// The routes for the connections after the `first`, given the addresses that each end offers and the
/// kernel's choice of a `source` for a destination. No two distinct routes share an address.
pub fn further(
    first: Route,
    own: &[IpAddr],
    theirs: &[IpAddr],
    source: impl Fn(IpAddr) -> Option<IpAddr>,
) -> Vec<Route> {
    let mut routes = vec![first];
    // An interface's addresses of the other family would look like another interface.
    let mut theirs: Vec<_> = theirs.into();
    theirs.sort_by_key(|to| to.is_ipv4() != first.1.is_ipv4());
    for to in theirs.into_iter().filter(|to| *to != first.1) {
        // An address that this host has too belongs to a container bridge.
        let Some(usual) = source(to).filter(|usual| *usual != to) else { continue };
        let free = own.iter().filter(|from| routes.iter().all(|route| route.0 != **from));
        // Several interfaces may be in one subnet, where the kernel names only the first.
        let is_beside =
            |from: IpAddr| closeness(from, to).min(24) >= closeness(usual, to).clamp(16, 24);
        let from = free
            .filter(|from| **from == usual || is_beside(**from))
            .min_by_key(|from| **from != usual);
        routes.extend(from.map(|from| (*from, to)));
    }
    routes.into_iter().cycle().skip(1).take(MOST_CONNECTIONS - PRIMARY - 1).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each host's first address is the first route's. The kernel takes the closest source.
    fn routes(own: &[&str], unoffered: &[&str], theirs: &[&str]) -> Vec<String> {
        let parse =
            |list: &[&str]| Vec::<IpAddr>::from_iter(list.iter().map(|it| it.parse().unwrap()));
        let (all, own, theirs) = (parse(&[own, unoffered].concat()), parse(own), parse(theirs));
        let subnet = |from: IpAddr, to| closeness(from, to) >= 24;
        let source = |to| {
            let exact = all.iter().find(|from| **from == to);
            exact.or(all.iter().find(|from| subnet(**from, to))).or(all.first()).copied()
        };
        let found = further((own[0], theirs[0]), &own, &theirs, source);
        found.iter().map(|(from, to)| format!("{from}>{to}")).collect()
    }

    #[test]
    fn interfaces_are_paired_and_decoys_are_not() {
        let [first, second] = ["10.0.0.1>10.0.0.2", "10.0.1.1>10.0.1.2"];
        let theirs = ["10.0.0.2", "172.17.0.1", "10.0.1.2"];
        assert_eq!(
            routes(&["10.0.0.1", "172.17.0.1", "10.0.1.1"], &[], &theirs),
            [second, first, second]
        );
        assert_eq!(routes(&["10.0.0.1", "192.168.122.1"], &[], &theirs), [first; 3]);
        // COLLRS_SOCKET_IFNAME leaves this host's second interface out.
        assert_eq!(routes(&["10.0.0.1"], &["10.0.1.1"], &theirs), [first; 3]);
        let one_subnet = routes(&["10.0.0.1", "10.0.0.3"], &[], &["10.0.0.2", "10.0.0.4"]);
        assert_eq!(one_subnet[0], "10.0.0.3>10.0.0.4");
    }
}
