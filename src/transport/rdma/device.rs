//! Which of libfabric's providers and domains a process uses.

use super::abi::*;
use super::library::{Library, string};
use crate::error::{Error, ErrorKind, Result};
use crate::os::{file, host};
use std::net::IpAddr;
use std::ptr::{null, null_mut};

/// The providers that need no card. None is used unless `FI_PROVIDER` asks for it.
const SOFTWARE: [&str; 6] = ["tcp", "net", "udp", "sockets", "shm", "sm2"];

/// What the choice goes by.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Device {
    /// With its layers, as in `verbs;ofi_rxm`.
    pub provider: String,
    pub domain: String,
    pub address: Option<IpAddr>,
    /// In bytes a second.
    pub speed: Option<u64>,
    pub is_down: bool,
    /// From this thread's cores, on the scale of NUMA distances.
    pub distance: Option<u32>,
}

/// Where a rank is.
pub struct Place<'a> {
    /// The addresses that it offers to other hosts, best first. `None` if its job has no other host.
    pub addresses: Option<&'a [IpAddr]>,
    /// How many of its host's processes come before its own.
    pub local_rank: usize,
}

impl Device {
    pub fn is_software(&self) -> bool {
        SOFTWARE.contains(&self.provider.split(';').next().unwrap_or_default())
    }

    fn is_loopback(&self) -> bool {
        self.address.is_some_and(|address| address.is_loopback())
    }

    /// # Safety
    /// `info` is from `fi_getinfo`.
    unsafe fn of(info: &Info) -> Self {
        // SAFETY: the caller's promise. Only the parts that describe a card may be missing.
        unsafe {
            let (nic, domain) = (info.nic.as_ref(), string((*info.domain_attr).name));
            let link = nic.and_then(|nic| nic.link_attr.as_ref());
            let bus = nic.and_then(|nic| nic.bus_attr.as_ref());
            let folder = match bus.filter(|bus| bus.bus_type == FI_BUS_PCI).map(|bus| &bus.attr) {
                Some(PciAttr { domain_id, bus_id, device_id, function_id }) => format!(
                    "/sys/bus/pci/devices/{domain_id:04x}:{bus_id:02x}:{device_id:02x}.{function_id:x}"
                ),
                None => format!("/sys/class/infiniband/{domain}/device"),
            };
            let is_socket = (FI_SOCKADDR..=FI_SOCKADDR_IN6).contains(&info.addr_format);
            let address = (is_socket && !info.src_addr.is_null())
                .then(|| std::slice::from_raw_parts(info.src_addr.cast(), info.src_addrlen));
            Self {
                provider: string((*info.fabric_attr).prov_name),
                address: address.and_then(ip_of),
                speed: link.map(|link| link.speed as u64 / 8).filter(|speed| *speed > 0),
                is_down: link.is_some_and(|link| link.state == FI_LINK_DOWN),
                distance: distance(&folder, &host::core_mask(), &|path| {
                    file::read_to_string(path).ok()
                }),
                domain,
            }
        }
    }
}

/// The address in a `sockaddr`.
fn ip_of(socket: &[u8]) -> Option<IpAddr> {
    match u16::from_ne_bytes(*socket.first_chunk()?).into() {
        libc::AF_INET => Some((*socket.get(4..)?.first_chunk::<4>()?).into()),
        libc::AF_INET6 => Some((*socket.get(8..)?.first_chunk::<16>()?).into()),
        _ => None,
    }
}

/// The mean NUMA distance from `cores` to the device that has this `folder` in sysfs.
pub fn distance(folder: &str, cores: &[u64], read: &dyn Fn(&str) -> Option<String>) -> Option<u32> {
    let numbers = |path: &str| -> Option<Vec<usize>> {
        let mut all = Vec::new();
        for range in read(path)?.trim().split(',').filter(|range| !range.is_empty()) {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            all.extend(first.parse::<usize>().ok()?..=last.parse().ok()?);
        }
        Some(all)
    };
    let own: usize = read(&format!("{folder}/numa_node"))?.trim().parse().ok()?;
    let distances = read(&format!("/sys/devices/system/node/node{own}/distance"))?;
    let (mut sum, mut count) = (0, 0);
    for (node, distance) in
        numbers("/sys/devices/system/node/online")?.iter().zip(distances.split_whitespace())
    {
        let is_allowed =
            |core: &&usize| cores.get(*core / 64).is_some_and(|it| it >> (*core % 64) & 1 == 1);
        let listed = numbers(&format!("/sys/devices/system/node/node{node}/cpulist"))?;
        let allowed = listed.iter().filter(is_allowed).count() as u32;
        (sum, count) = (sum + allowed * distance.parse::<u32>().ok()?, count + allowed);
    }
    sum.checked_div(count)
}

/// The index of the device to use. libfabric has listed them best first.
pub fn choose(devices: &[Device], place: &Place, allows_software: bool) -> Option<usize> {
    let all = || devices.iter().enumerate();
    let is_card = |it: &Device| !it.is_software() && !it.is_down && !it.is_loopback();
    if let Some((_, first)) = all().find(|(_, device)| is_card(device)) {
        let mut cards: Vec<(usize, &Device)> = Vec::new();
        // verbs lists a card again for XRC, which cannot connect to its usual kind of connection.
        let kind = |it: &Device| (it.provider.clone(), it.domain.ends_with("-xrc"));
        for (index, device) in all().filter(|(_, it)| is_card(it) && kind(it) == kind(first)) {
            // A card is listed once for each of its addresses. Every host should take the same family.
            match cards.iter_mut().find(|(_, known)| known.domain == device.domain) {
                Some(known) if family(device) < family(known.1) => *known = (index, device),
                Some(_) => {}
                None => cards.push((index, device)),
            }
        }
        // A slower card is usually for management, on another network.
        let rating = |it: &Device| (std::cmp::Reverse(it.speed), it.distance.unwrap_or(u32::MAX));
        let best = cards.iter().map(|(_, card)| rating(card)).min()?;
        cards.retain(|(_, card)| rating(card) == best);
        return Some(cards[place.local_rank % cards.len()].0);
    }
    let rating = |device: &Device| match place.addresses {
        None => Some((usize::from(!device.is_loopback()), family(device))),
        Some(offered) => device.address.filter(|_| !device.is_loopback()).map(|own| {
            (offered.iter().position(|it| *it == own).unwrap_or(usize::MAX), family(device))
        }),
    };
    let usable = all().filter(|(_, device)| allows_software && device.is_software());
    usable.filter_map(|(index, device)| Some((rating(device)?, index))).min().map(|best| best.1)
}

/// Lower is better.
fn family(device: &Device) -> u8 {
    match device.address {
        Some(IpAddr::V4(_)) => 0,
        Some(IpAddr::V6(address)) if address.is_unicast_link_local() => 2,
        _ => 1,
    }
}

/// The RDMA and Slingshot cards that the kernel knows of. This loads nothing.
pub fn cards() -> Vec<String> {
    let folders = ["/sys/class/infiniband", "/sys/class/cxi"].map(std::fs::read_dir);
    let entries = folders.into_iter().flatten().flatten().flatten();
    let mut names = Vec::from_iter(entries.map(|entry| entry.file_name().to_string_lossy().into()));
    names.sort();
    names
}

/// One of libfabric's lists, which owns its entries.
struct List(Library, *mut Info);

impl Drop for List {
    fn drop(&mut self) {
        // SAFETY: the list is libfabric's, or null.
        unsafe { (self.0.freeinfo)(self.1) };
    }
}

/// A device, and libfabric's description of it.
pub struct Choice {
    pub device: Device,
    pub info: *mut Info,
    _list: List,
}

// SAFETY: the description is plain memory that this owns.
unsafe impl Send for Choice {}

/// Everything that offers reliable tagged messages of `largest` bytes.
fn list(library: Library, largest: usize) -> Result<List> {
    // SAFETY: `fi_dupinfo` gives zeroed hints with all their parts, and `fi_getinfo` only reads them.
    unsafe {
        let hints = List(library, (library.dupinfo)(null()));
        let wanted = hints
            .1
            .as_mut()
            .ok_or_else(|| Error::system("call libfabric", std::io::ErrorKind::OutOfMemory))?;
        (wanted.caps, wanted.mode) = (FI_TAGGED, FI_CONTEXT | FI_CONTEXT2);
        ((*wanted.ep_attr).r#type, (*wanted.ep_attr).max_msg_size) = (FI_EP_RDM, largest);
        ((*wanted.tx_attr).msg_order, (*wanted.rx_attr).msg_order) = (FI_ORDER_SAS, FI_ORDER_SAS);
        let domain = &mut *wanted.domain_attr;
        (domain.threading, domain.resource_mgmt) = (FI_THREAD_DOMAIN, FI_RM_ENABLED);
        domain.data_progress = FI_PROGRESS_MANUAL;
        domain.mr_mode =
            FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
        let mut found = null_mut();
        match -(library.getinfo)(library.api(), null(), null(), 0, hints.1, &mut found) {
            0 => Ok(List(library, found)),
            FI_ENODATA => Ok(List(library, null_mut())),
            code => Err(Error::new(
                ErrorKind::System,
                format!(
                    "{} cannot list its providers: {}",
                    library.title(),
                    library.describe(code)
                ),
            )),
        }
    }
}

impl Choice {
    pub fn make(library: Library, place: &Place, largest: usize) -> Result<Self> {
        let list = list(library, largest)?;
        let first = Some(list.1).filter(|info| !info.is_null());
        // SAFETY: each entry is from `fi_getinfo`, and lives as long as the list.
        let (infos, mut devices): (Vec<_>, Vec<_>) = unsafe {
            std::iter::successors(first, |info| Some((**info).next).filter(|next| !next.is_null()))
                .map(|info| (info, Device::of(&*info)))
                .unzip()
        };
        let asked = std::env::var("FI_PROVIDER").ok().filter(|names| !names.is_empty());
        let allows_software = asked.as_ref().is_some_and(|names| !names.starts_with('^'));
        if let Some(index) = choose(&devices, place, allows_software) {
            return Ok(Self {
                device: devices.swap_remove(index),
                info: infos[index],
                _list: list,
            });
        }
        let (title, cards) = (library.title(), cards());
        let state = match &cards[..] {
            [] => "the kernel shows no RDMA card: load its driver, and in a container pass /dev/infiniband in".into(),
            cards => format!(
                "the kernel shows {}: check that its port is up and has an address, that libfabric and \
                 rdma-core have its provider, and that fi_info -t FI_EP_RDM lists it",
                cards.join(", ")
            ),
        };
        let text = match asked.filter(|_| allows_software) {
            Some(names) if devices.iter().any(Device::is_software) => format!(
                "FI_PROVIDER is {names:?}, under which {title} has no device that other hosts can reach; \
                 correct it, and any FI_TCP_IFACE"
            ),
            Some(names) => format!(
                "FI_PROVIDER is {names:?}, and {title} has no such provider with a usable device \
                 (fi_info -l lists the providers); {state}"
            ),
            None => format!(
                "{title} finds no RDMA device, and {state}; or set FI_PROVIDER=tcp to run without a card"
            ),
        };
        Err(Error::new(ErrorKind::System, text))
    }
}
