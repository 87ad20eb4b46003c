//! libfabric's structures. Each object starts with a `fid`, and points to tables of its functions.

use std::ffi::{c_char, c_int, c_void};
use std::mem::offset_of;

use libc::iovec;

/// A structure's name and size, and the names and offsets of its fields.
pub type Layout = (&'static str, usize, &'static [(&'static str, usize)]);

/// A function that neither the transport calls nor the provider offers, whatever its arguments.
pub type Unused = unsafe extern "C" fn() -> isize;

/// Declares plain structures, whose default is all zeros, and then tables of functions.
macro_rules! declare {
    (
        $(struct $name:ident { $($field:ident: $type:ty),* $(,)? })*
        ;
        $(table $table:ident {
            $($function:ident: $(($($argument:ty),*) -> $result:ty)? $(= $other:ty)?;)*
        })*
    ) => {
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name { $(pub $field: $type),* }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: it holds only integers and raw pointers.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*
        $(
            #[repr(C)]
            pub struct $table {
                pub size: usize,
                $(pub $function: $(unsafe extern "C" fn($($argument),*) -> $result)? $($other)?),*
            }
        )*

        /// For the layout test.
        pub const LAYOUTS: &[Layout] = &[
            $(declare!(@layout $name $($field)*),)*
            $(declare!(@layout $table size $($function)*),)*
            declare!(@layout fi_provider version fi_version context name getinfo fabric cleanup),
        ];
    };
    (@layout $name:ident $($field:ident)*) => {
        (stringify!($name), size_of::<$name>(), &[$((stringify!($field), offset_of!($name, $field))),*])
    };
}

/// A buffer, a memory descriptor, or the user's context.
pub type Opaque = *mut c_void;

#[repr(C)]
pub struct fi_provider {
    pub version: u32,
    pub fi_version: u32,
    /// libfabric writes to this.
    pub context: [usize; 4],
    pub name: *const c_char,
    pub getinfo: GetInfo,
    pub fabric: OpenFabric,
    pub cleanup: Option<unsafe extern "C" fn()>,
}

pub type GetInfo = unsafe extern "C" fn(
    u32,
    *const c_char,
    *const c_char,
    u64,
    *const fi_info,
    *mut *mut fi_info,
) -> c_int;

pub type OpenFabric =
    unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, Opaque) -> c_int;

declare! {
    struct fi_info {
        next: *mut fi_info, caps: u64, mode: u64, addr_format: u32,
        src_addrlen: usize, dest_addrlen: usize, src_addr: Opaque, dest_addr: Opaque,
        handle: *mut fid, tx_attr: *mut fi_tx_attr, rx_attr: *mut fi_rx_attr,
        ep_attr: *mut fi_ep_attr, domain_attr: *mut fi_domain_attr,
        fabric_attr: *mut fi_fabric_attr, nic: Opaque,
    }
    struct fi_tx_attr {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64,
        inject_size: usize, size: usize, iov_limit: usize, rma_iov_limit: usize, tclass: u32,
    }
    struct fi_rx_attr {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64,
        total_buffered_recv: usize, size: usize, iov_limit: usize,
    }
    struct fi_ep_attr {
        r#type: u32, protocol: u32, protocol_version: u32,
        max_msg_size: usize, msg_prefix_size: usize,
        max_order_raw_size: usize, max_order_war_size: usize, max_order_waw_size: usize,
        mem_tag_format: u64, tx_ctx_cnt: usize, rx_ctx_cnt: usize,
        auth_key_size: usize, auth_key: *mut u8,
    }
    struct fi_domain_attr {
        domain: *mut fid_domain, name: *mut c_char, threading: u32,
        control_progress: u32, data_progress: u32, resource_mgmt: u32, av_type: u32,
        mr_mode: c_int, mr_key_size: usize, cq_data_size: usize, cq_cnt: usize, ep_cnt: usize,
        tx_ctx_cnt: usize, rx_ctx_cnt: usize, max_ep_tx_ctx: usize, max_ep_rx_ctx: usize,
        max_ep_stx_ctx: usize, max_ep_srx_ctx: usize, cntr_cnt: usize, mr_iov_limit: usize,
        caps: u64, mode: u64, auth_key: *mut u8, auth_key_size: usize,
        max_err_data: usize, mr_cnt: usize, tclass: u32,
    }
    struct fi_fabric_attr {
        fabric: *mut fid_fabric, name: *mut c_char, prov_name: *mut c_char,
        prov_version: u32, api_version: u32,
    }
    struct fi_av_attr {
        r#type: u32, rx_ctx_bits: c_int, count: usize, ep_per_node: usize,
        name: *const c_char, map_addr: Opaque, flags: u64,
    }
    struct fi_eq_attr {
        size: usize, flags: u64, wait_obj: u32, signaling_vector: c_int, wait_set: Opaque,
    }
    struct fi_cq_attr {
        size: usize, flags: u64, format: u32, wait_obj: u32, signaling_vector: c_int,
        wait_cond: u32, wait_set: Opaque,
    }
    struct fi_mr_attr {
        mr_iov: *const iovec, iov_count: usize, access: u64, offset: u64, requested_key: u64,
        context: Opaque, auth_key_size: usize, auth_key: *mut u8, iface: u32, device: u64,
    }

    struct fid { fclass: usize, context: Opaque, ops: *const fi_ops }
    struct fid_fabric { fid: fid, ops: *const fi_ops_fabric, api_version: u32 }
    struct fid_domain { fid: fid, ops: *const fi_ops_domain, mr: *const fi_ops_mr }
    struct fid_mr { fid: fid, mem_desc: Opaque, key: u64 }
    struct fid_av { fid: fid, ops: *const fi_ops_av }
    struct fid_eq { fid: fid, ops: *const fi_ops_eq }
    struct fid_cq { fid: fid, ops: *const fi_ops_cq }
    struct fid_pep { fid: fid, ops: *const fi_ops_ep, cm: *const fi_ops_cm }
    struct fid_ep {
        fid: fid, ops: *const fi_ops_ep, cm: *const fi_ops_cm,
        msg: *const fi_ops_msg, rma: *const fi_ops_rma,
        tagged: *const c_void, atomic: *const c_void, collective: *const c_void,
    }

    struct fi_context2 { internal: [usize; 8] }
    struct fi_msg {
        msg_iov: *const iovec, desc: *mut Opaque, iov_count: usize, addr: u64,
        context: Opaque, data: u64,
    }
    struct fi_rma_iov { addr: u64, len: usize, key: u64 }
    struct fi_msg_rma {
        msg_iov: *const iovec, desc: *mut Opaque, iov_count: usize, addr: u64,
        rma_iov: *const fi_rma_iov, rma_iov_count: usize, context: Opaque, data: u64,
    }

    struct fi_eq_cm_entry { fid: *mut fid, info: *mut fi_info, data: [u8; 0] }
    struct fi_eq_err_entry {
        fid: *mut fid, context: Opaque, data: u64, err: c_int, prov_errno: c_int,
        err_data: Opaque, err_data_size: usize,
    }
    struct fi_cq_entry { op_context: Opaque }
    struct fi_cq_msg_entry { op_context: Opaque, flags: u64, len: usize }
    struct fi_cq_data_entry { op_context: Opaque, flags: u64, len: usize, buf: Opaque, data: u64 }
    struct fi_cq_tagged_entry {
        op_context: Opaque, flags: u64, len: usize, buf: Opaque, data: u64, tag: u64,
    }
    struct fi_cq_err_entry {
        op_context: Opaque, flags: u64, len: usize, buf: Opaque, data: u64, tag: u64,
        olen: usize, err: c_int, prov_errno: c_int, err_data: Opaque, err_data_size: usize,
    }
    ;
    table fi_ops {
        close: (*mut fid) -> c_int;
        bind: (*mut fid, *mut fid, u64) -> c_int;
        control: (*mut fid, c_int, Opaque) -> c_int;
        ops_open: = Unused;
        tostr: = Option<Unused>;
        ops_set: = Unused;
    }
    table fi_ops_fabric {
        domain: (*mut fid_fabric, *mut fi_info, *mut *mut fid_domain, Opaque) -> c_int;
        passive_ep: (*mut fid_fabric, *mut fi_info, *mut *mut fid_pep, Opaque) -> c_int;
        eq_open: (*mut fid_fabric, *mut fi_eq_attr, *mut *mut fid_eq, Opaque) -> c_int;
        wait_open: = Unused;
        trywait: (*mut fid_fabric, *mut *mut fid, c_int) -> c_int;
        domain2: = Unused;
    }
    table fi_ops_domain {
        av_open: (*mut fid_domain, *mut fi_av_attr, *mut *mut fid_av, Opaque) -> c_int;
        cq_open: (*mut fid_domain, *mut fi_cq_attr, *mut *mut fid_cq, Opaque) -> c_int;
        endpoint: (*mut fid_domain, *mut fi_info, *mut *mut fid_ep, Opaque) -> c_int;
        scalable_ep: = Unused;
        cntr_open: = Unused;
        poll_open: = Unused;
        stx_ctx: = Unused;
        srx_ctx: = Unused;
        query_atomic: = Unused;
        query_collective: = Unused;
        endpoint2: = Unused;
    }
    table fi_ops_mr {
        reg: (*mut fid, Opaque, usize, u64, u64, u64, u64, *mut *mut fid_mr, Opaque) -> c_int;
        regv: (*mut fid, *const iovec, usize, u64, u64, u64, u64, *mut *mut fid_mr, Opaque) -> c_int;
        regattr: (*mut fid, *const fi_mr_attr, u64, *mut *mut fid_mr) -> c_int;
    }
    table fi_ops_av {
        insert: (*mut fid_av, *const c_void, usize, *mut u64, u64, Opaque) -> c_int;
        insertsvc: = Unused;
        insertsym: = Unused;
        remove: (*mut fid_av, *mut u64, usize, u64) -> c_int;
        lookup: = Unused;
        straddr: = Unused;
        av_set: = Unused;
    }
    table fi_ops_eq {
        read: (*mut fid_eq, *mut u32, Opaque, usize, u64) -> isize;
        readerr: (*mut fid_eq, *mut fi_eq_err_entry, u64) -> isize;
        write: (*mut fid_eq, u32, *const c_void, usize, u64) -> isize;
        sread: (*mut fid_eq, *mut u32, Opaque, usize, c_int, u64) -> isize;
        strerror: (*mut fid_eq, c_int, *const c_void, *mut c_char, usize) -> *const c_char;
    }
    table fi_ops_cq {
        read: (*mut fid_cq, Opaque, usize) -> isize;
        readfrom: (*mut fid_cq, Opaque, usize, *mut u64) -> isize;
        readerr: (*mut fid_cq, *mut fi_cq_err_entry, u64) -> isize;
        sread: (*mut fid_cq, Opaque, usize, *const c_void, c_int) -> isize;
        sreadfrom: (*mut fid_cq, Opaque, usize, *mut u64, *const c_void, c_int) -> isize;
        signal: (*mut fid_cq) -> c_int;
        strerror: (*mut fid_cq, c_int, *const c_void, *mut c_char, usize) -> *const c_char;
    }
    table fi_ops_ep {
        cancel: = Unused;
        getopt: (*mut fid, c_int, c_int, Opaque, *mut usize) -> c_int;
        setopt: (*mut fid, c_int, c_int, *const c_void, usize) -> c_int;
        tx_ctx: = Unused;
        rx_ctx: = Unused;
        rx_size_left: = Unused;
        tx_size_left: = Unused;
    }
    table fi_ops_cm {
        setname: (*mut fid, Opaque, usize) -> c_int;
        getname: (*mut fid, Opaque, *mut usize) -> c_int;
        getpeer: (*mut fid_ep, Opaque, *mut usize) -> c_int;
        connect: (*mut fid_ep, *const c_void, *const c_void, usize) -> c_int;
        listen: (*mut fid_pep) -> c_int;
        accept: (*mut fid_ep, *const c_void, usize) -> c_int;
        reject: (*mut fid_pep, *mut fid, *const c_void, usize) -> c_int;
        shutdown: (*mut fid_ep, u64) -> c_int;
        join: = Unused;
    }
    table fi_ops_msg {
        recv: (*mut fid_ep, Opaque, usize, Opaque, u64, Opaque) -> isize;
        recvv: (*mut fid_ep, *const iovec, *mut Opaque, usize, u64, Opaque) -> isize;
        recvmsg: (*mut fid_ep, *const fi_msg, u64) -> isize;
        send: (*mut fid_ep, Opaque, usize, Opaque, u64, Opaque) -> isize;
        sendv: (*mut fid_ep, *const iovec, *mut Opaque, usize, u64, Opaque) -> isize;
        sendmsg: (*mut fid_ep, *const fi_msg, u64) -> isize;
        inject: (*mut fid_ep, Opaque, usize, u64) -> isize;
        senddata: (*mut fid_ep, Opaque, usize, Opaque, u64, u64, Opaque) -> isize;
        injectdata: (*mut fid_ep, Opaque, usize, u64, u64) -> isize;
    }
    table fi_ops_rma {
        read: (*mut fid_ep, Opaque, usize, Opaque, u64, u64, u64, Opaque) -> isize;
        readv: (*mut fid_ep, *const iovec, *mut Opaque, usize, u64, u64, u64, Opaque) -> isize;
        readmsg: (*mut fid_ep, *const fi_msg_rma, u64) -> isize;
        write: (*mut fid_ep, Opaque, usize, Opaque, u64, u64, u64, Opaque) -> isize;
        writev: (*mut fid_ep, *const iovec, *mut Opaque, usize, u64, u64, u64, Opaque) -> isize;
        writemsg: (*mut fid_ep, *const fi_msg_rma, u64) -> isize;
        inject: (*mut fid_ep, Opaque, usize, u64, u64, u64) -> isize;
        writedata: (*mut fid_ep, Opaque, usize, Opaque, u64, u64, u64, u64, Opaque) -> isize;
        injectdata: (*mut fid_ep, Opaque, usize, u64, u64, u64, u64) -> isize;
    }
}
