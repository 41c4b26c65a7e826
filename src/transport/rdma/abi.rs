//! The part of libfabric's ABI 1.3 that collrs uses. A test holds it to the headers.
//!
//! A structure that libfabric allocates is declared only as far as its last field that is used here.

use std::ffi::{c_char, c_int, c_void};

/// Declares structures with their names in C. A field named `_…` stands for some that are not used.
macro_rules! structures {
    ($($name:ident = $c:literal { $($field:ident: $type:ty,)* })*) => {
        $(#[repr(C)] pub struct $name { $(pub $field: $type,)* })*

        /// Each field's structure, name, offset and size.
        #[cfg(test)]
        pub const FIELDS: &[(&str, &str, usize, usize)] = &[$($(
            ($c, stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>()),
        )*)*];
    };
}

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*

        #[cfg(test)]
        pub const CONSTANTS: &[(&str, u64)] = &[$((stringify!($name), $name as u64),)*];
    };
}

constants! {
    FI_TAGGED: u64 = 1 << 3;
    FI_RECV: u64 = 1 << 10;
    FI_SEND: u64 = 1 << 11;
    FI_CONTEXT: u64 = 1 << 59;
    FI_CONTEXT2: u64 = 1 << 52;
    FI_ORDER_SAS: u64 = 1 << 8;
    FI_ADDR_UNSPEC: u64 = u64::MAX;
    FI_MR_LOCAL: c_int = 1 << 2;
    FI_MR_VIRT_ADDR: c_int = 1 << 4;
    FI_MR_ALLOCATED: c_int = 1 << 5;
    FI_MR_PROV_KEY: c_int = 1 << 6;
    FI_MR_ENDPOINT: c_int = 1 << 9;
    FI_SOCKADDR: u32 = 1;
    FI_SOCKADDR_IN6: u32 = 3;
    FI_EP_RDM: c_int = 3;
    FI_THREAD_DOMAIN: c_int = 3;
    FI_PROGRESS_MANUAL: c_int = 2;
    FI_RM_ENABLED: c_int = 2;
    FI_BUS_PCI: c_int = 1;
    FI_LINK_DOWN: c_int = 1;
    FI_CQ_FORMAT_MSG: c_int = 2;
    FI_WAIT_NONE: c_int = 0;
    FI_WAIT_FD: c_int = 3;
    FI_GETWAIT: c_int = 5;
    FI_ENABLE: c_int = 6;
    FI_EAGAIN: c_int = libc::EAGAIN;
    FI_EBUSY: c_int = libc::EBUSY;
    FI_ENODATA: c_int = libc::ENODATA;
    FI_EAVAIL: c_int = 259;
}

pub type Void = *mut c_void;
/// A `fi_addr_t`.
pub type PeerAddress = u64;
type Open<A, T> = unsafe extern "C" fn(*mut Fid, *mut A, *mut *mut T, Void) -> c_int;

structures! {
    Fid = "fid" {
        fclass: usize,
        context: Void,
        ops: *const FidOps,
    }
    FidOps = "fi_ops" {
        size: usize,
        close: unsafe extern "C" fn(*mut Fid) -> c_int,
        bind: unsafe extern "C" fn(*mut Fid, *mut Fid, u64) -> c_int,
        control: unsafe extern "C" fn(*mut Fid, c_int, Void) -> c_int,
    }

    Info = "fi_info" {
        next: *mut Info,
        caps: u64,
        mode: u64,
        addr_format: u32,
        src_addrlen: usize,
        dest_addrlen: usize,
        src_addr: Void,
        _destination: [Void; 2],
        tx_attr: *mut TxAttr,
        rx_attr: *mut RxAttr,
        ep_attr: *mut EpAttr,
        domain_attr: *mut DomainAttr,
        fabric_attr: *mut FabricAttr,
        nic: *const Nic,
    }
    TxAttr = "fi_tx_attr" {
        _flags: [u64; 3],
        msg_order: u64,
        comp_order: u64,
        inject_size: usize,
        size: usize,
        iov_limit: usize,
    }
    RxAttr = "fi_rx_attr" {
        _flags: [u64; 3],
        msg_order: u64,
    }
    EpAttr = "fi_ep_attr" {
        r#type: c_int,
        protocol: u32,
        protocol_version: u32,
        max_msg_size: usize,
        _sizes: [usize; 4],
        mem_tag_format: u64,
    }
    DomainAttr = "fi_domain_attr" {
        domain: Void,
        name: *const c_char,
        threading: c_int,
        control_progress: c_int,
        data_progress: c_int,
        resource_mgmt: c_int,
        av_type: c_int,
        mr_mode: c_int,
    }
    FabricAttr = "fi_fabric_attr" {
        fabric: Void,
        name: *const c_char,
        prov_name: *const c_char,
    }
    Nic = "fid_nic" {
        fid: Fid,
        device_attr: Void,
        bus_attr: *const BusAttr,
        link_attr: *const LinkAttr,
    }
    BusAttr = "fi_bus_attr" {
        bus_type: c_int,
        attr: PciAttr,
    }
    PciAttr = "fi_pci_attr" {
        domain_id: u16,
        bus_id: u8,
        device_id: u8,
        function_id: u8,
    }
    LinkAttr = "fi_link_attr" {
        address: *const c_char,
        mtu: usize,
        speed: usize,
        state: c_int,
    }

    Fabric = "fid_fabric" {
        fid: Fid,
        ops: *const FabricOps,
    }
    FabricOps = "fi_ops_fabric" {
        size: usize,
        domain: Open<Info, Domain>,
        _others: [usize; 3],
        trywait: Option<unsafe extern "C" fn(*mut Fabric, *mut *mut Fid, c_int) -> c_int>,
    }
    Domain = "fid_domain" {
        fid: Fid,
        ops: *const DomainOps,
        mr: *const MrOps,
    }
    DomainOps = "fi_ops_domain" {
        size: usize,
        av_open: Open<AvAttr, Av>,
        cq_open: Open<CqAttr, Cq>,
        endpoint: Open<Info, Ep>,
    }
    MrOps = "fi_ops_mr" {
        size: usize,
        reg: unsafe extern "C" fn(*mut Fid, Void, usize, u64, u64, u64, u64, *mut *mut Mr, Void) -> c_int,
    }
    Mr = "fid_mr" {
        fid: Fid,
        mem_desc: Void,
    }

    AvAttr = "fi_av_attr" {
        r#type: c_int,
        rx_ctx_bits: c_int,
        count: usize,
        ep_per_node: usize,
        name: *const c_char,
        map_addr: Void,
        flags: u64,
    }
    Av = "fid_av" {
        fid: Fid,
        ops: *const AvOps,
    }
    AvOps = "fi_ops_av" {
        size: usize,
        insert: unsafe extern "C" fn(*mut Av, Void, usize, *mut PeerAddress, u64, Void) -> c_int,
    }

    CqAttr = "fi_cq_attr" {
        size: usize,
        flags: u64,
        format: c_int,
        wait_obj: c_int,
        signaling_vector: c_int,
        wait_cond: c_int,
        wait_set: Void,
    }
    Cq = "fid_cq" {
        fid: Fid,
        ops: *const CqOps,
    }
    CqOps = "fi_ops_cq" {
        size: usize,
        read: unsafe extern "C" fn(*mut Cq, *mut CqEntry, usize) -> isize,
        readfrom: usize,
        readerr: unsafe extern "C" fn(*mut Cq, *mut CqError, u64) -> isize,
    }
    CqEntry = "fi_cq_msg_entry" {
        op_context: Void,
        flags: u64,
        len: usize,
    }
    CqError = "fi_cq_err_entry" {
        op_context: Void,
        _message: [u64; 6],
        err: c_int,
        prov_errno: c_int,
        err_data: Void,
        err_data_size: usize,
        _later_versions: [u64; 4],
    }

    Ep = "fid_ep" {
        fid: Fid,
        ops: Void,
        cm: *const CmOps,
        _others: [Void; 2],
        tagged: *const TaggedOps,
    }
    CmOps = "fi_ops_cm" {
        size: usize,
        setname: usize,
        getname: unsafe extern "C" fn(*mut Fid, Void, *mut usize) -> c_int,
    }
    TaggedOps = "fi_ops_tagged" {
        size: usize,
        recv: unsafe extern "C" fn(*mut Ep, Void, usize, Void, PeerAddress, u64, u64, Void) -> isize,
        _receives: [usize; 2],
        send: unsafe extern "C" fn(*mut Ep, Void, usize, Void, PeerAddress, u64, Void) -> isize,
        sendv: unsafe extern "C" fn(*mut Ep, *const libc::iovec, *mut Void, usize, PeerAddress, u64, Void) -> isize,
        sendmsg: usize,
        inject: unsafe extern "C" fn(*mut Ep, *const u8, usize, PeerAddress, u64) -> isize,
    }
    Context = "fi_context2" {
        internal: [Void; 8],
    }
}
