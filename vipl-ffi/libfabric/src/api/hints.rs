//! What the provider offers, and whether that meets a program's hints.

use std::ffi::c_int;

use vipl::limits::{MAX_CQS, MAX_REGIONS, MAX_VIS};
use vipl::runtime::libfabric::*;

use crate::connect::MAX_DATA;
use crate::slots::{INJECT_SIZE, IOV_LIMIT};
use crate::transfer::PIECE;

const TX_CAPS: u64 = FI_MSG | FI_RMA | FI_SEND | FI_READ | FI_WRITE;
const RX_CAPS: u64 = FI_MSG | FI_RMA | FI_RECV | TARGET_CAPS;
const TARGET_CAPS: u64 = FI_REMOTE_READ | FI_REMOTE_WRITE;
const DOMAIN_CAPS: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;
const CAPS: u64 = TX_CAPS | RX_CAPS | DOMAIN_CAPS;

pub const TX_FLAGS: u64 =
    FI_COMPLETION | FI_INJECT | FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE;
pub const RX_FLAGS: u64 = FI_COMPLETION;

/// Only a read can be passed, by a later send or write. The orders of atomics hold as we have none.
const ORDER: u64 = (FI_ORDER_RAR | FI_ORDER_RAW | FI_ORDER_RAS)
    | (FI_ORDER_WAW | FI_ORDER_WAS | FI_ORDER_SAW | FI_ORDER_SAS)
    | (FI_ORDER_RMA_RAR | FI_ORDER_RMA_RAW | FI_ORDER_RMA_WAW)
    | (FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAW);

/// The target of RMA is named by its address, and by a key of our choice.
const TARGET_MR_MODE: c_int = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;

pub const DEFAULT_QUEUE_SIZE: usize = 1024;
pub const MAX_QUEUE_SIZE: usize = 1 << 16;

/// VIA's immediate data.
const CQ_DATA_SIZE: usize = 4;

/// The parts of an `fi_info`. In hints, 0 stands for anything.
#[derive(Default)]
pub struct Attributes {
    pub caps: u64,
    pub mode: u64,
    pub tx: fi_tx_attr,
    pub rx: fi_rx_attr,
    pub ep: fi_ep_attr,
    pub domain: fi_domain_attr,
}

/// The name of the first hint that cannot be met.
pub type Unmet = &'static str;

/// Fails with the name of the first hint whose condition is false.
macro_rules! require {
    ($($name:literal: $condition:expr,)*) => {$(
        let is_met: bool = $condition;
        if !is_met {
            return Err($name);
        }
    )*};
}

fn is_within(flags: u64, offered: u64) -> bool {
    flags & !offered == 0
}

fn or_default<T: Default + PartialEq>(hint: T, default: T) -> T {
    if hint == T::default() { default } else { hint }
}

/// A kind of transfer that is asked for without a direction has them all.
fn capabilities(wanted: u64) -> u64 {
    let mut caps = wanted | DOMAIN_CAPS;
    if wanted & (FI_MSG | FI_RMA) == 0 {
        caps |= FI_MSG | FI_RMA;
    }
    for (kind, directions) in
        [(FI_MSG, FI_SEND | FI_RECV), (FI_RMA, FI_READ | FI_WRITE | TARGET_CAPS)]
    {
        if caps & kind != 0 && caps & directions == 0 {
            caps |= directions;
        }
    }
    caps
}

pub fn offer(hints: &Attributes) -> Result<Attributes, Unmet> {
    require! { "caps": is_within(hints.caps, CAPS), }
    let caps = capabilities(hints.caps);
    let mut domain = offer_domain(hints, caps)?;
    let mut mode = if domain.mr_mode == FI_MR_BASIC { FI_LOCAL_MR } else { 0 };

    // An RMA write with CQ data uses up a receive, so a target that cannot allow that gets none.
    if caps & FI_REMOTE_WRITE != 0 {
        if or_default(hints.rx.mode, hints.mode) & FI_RX_CQ_DATA != 0 {
            mode |= FI_RX_CQ_DATA;
        } else {
            domain.cq_data_size = 0;
        }
    }
    require! { "cq_data_size": hints.domain.cq_data_size <= domain.cq_data_size, }

    Ok(Attributes {
        caps,
        mode,
        tx: offer_tx(&hints.tx, caps)?,
        rx: fi_rx_attr { mode: mode & FI_RX_CQ_DATA, ..offer_rx(&hints.rx, caps)? },
        ep: offer_ep(&hints.ep, domain.data_progress)?,
        domain,
    })
}

fn offer_tx(hints: &fi_tx_attr, caps: u64) -> Result<fi_tx_attr, Unmet> {
    require! {
        "tx_attr->caps": is_within(hints.caps, CAPS),
        "tx_attr->op_flags": is_within(hints.op_flags, TX_FLAGS),
        "tx_attr->msg_order": is_within(hints.msg_order, ORDER),
        "tx_attr->comp_order": is_within(hints.comp_order, FI_ORDER_STRICT),
        "tx_attr->inject_size": hints.inject_size <= INJECT_SIZE,
        "tx_attr->size": hints.size <= MAX_QUEUE_SIZE,
        "tx_attr->iov_limit": hints.iov_limit <= IOV_LIMIT,
        "tx_attr->rma_iov_limit": hints.rma_iov_limit <= IOV_LIMIT,
    }
    Ok(fi_tx_attr {
        caps: (caps | hints.caps) & TX_CAPS,
        op_flags: hints.op_flags,
        msg_order: ORDER,
        comp_order: hints.comp_order,
        inject_size: INJECT_SIZE,
        size: or_default(hints.size, DEFAULT_QUEUE_SIZE),
        iov_limit: IOV_LIMIT,
        rma_iov_limit: IOV_LIMIT,
        ..Default::default()
    })
}

fn offer_rx(hints: &fi_rx_attr, caps: u64) -> Result<fi_rx_attr, Unmet> {
    require! {
        "rx_attr->caps": is_within(hints.caps, CAPS),
        "rx_attr->op_flags": is_within(hints.op_flags, RX_FLAGS),
        "rx_attr->msg_order": is_within(hints.msg_order, ORDER),
        "rx_attr->comp_order": is_within(hints.comp_order, FI_ORDER_STRICT),
        "rx_attr->size": hints.size <= MAX_QUEUE_SIZE,
        "rx_attr->iov_limit": hints.iov_limit <= IOV_LIMIT,
    }
    Ok(fi_rx_attr {
        caps: (caps | hints.caps) & RX_CAPS,
        op_flags: hints.op_flags,
        msg_order: ORDER,
        comp_order: hints.comp_order,
        size: or_default(hints.size, DEFAULT_QUEUE_SIZE),
        iov_limit: IOV_LIMIT,
        ..Default::default()
    })
}

fn offer_ep(hints: &fi_ep_attr, data_progress: u32) -> Result<fi_ep_attr, Unmet> {
    // A receive goes on to its second piece only when the program reads its completion queue.
    let max_msg_size = if data_progress == FI_PROGRESS_AUTO { PIECE - 1 } else { usize::MAX };
    require! {
        "ep_attr->type": or_default(hints.r#type, FI_EP_MSG) == FI_EP_MSG,
        "ep_attr->protocol": hints.protocol == 0,
        "ep_attr->max_msg_size": hints.max_msg_size <= max_msg_size,
        "ep_attr->max_order_raw_size": hints.max_order_raw_size <= max_msg_size,
        "ep_attr->max_order_war_size": hints.max_order_war_size == 0,
        "ep_attr->max_order_waw_size": hints.max_order_waw_size <= max_msg_size,
        "ep_attr->tx_ctx_cnt": hints.tx_ctx_cnt <= 1,
        "ep_attr->rx_ctx_cnt": hints.rx_ctx_cnt <= 1,
        "ep_attr->auth_key_size": hints.auth_key_size == 0,
    }
    Ok(fi_ep_attr {
        r#type: FI_EP_MSG,
        max_msg_size,
        max_order_raw_size: max_msg_size,
        max_order_waw_size: max_msg_size,
        tx_ctx_cnt: 1,
        rx_ctx_cnt: 1,
        ..Default::default()
    })
}

fn offer_mr_mode(hints: &Attributes, caps: u64) -> Result<c_int, Unmet> {
    let allowed = hints.domain.mr_mode;
    // These are the names that the same modes had before version 1.5.
    if allowed == FI_MR_BASIC && hints.mode & FI_LOCAL_MR != 0 {
        return Ok(FI_MR_BASIC);
    }
    let needed = FI_MR_LOCAL | if caps & TARGET_CAPS == 0 { 0 } else { TARGET_MR_MODE };
    require! {
        "domain_attr->mr_mode": allowed & (needed | FI_MR_BASIC | FI_MR_SCALABLE) == needed,
    }
    Ok(allowed & (FI_MR_LOCAL | TARGET_MR_MODE))
}

fn offer_domain(all_hints: &Attributes, caps: u64) -> Result<fi_domain_attr, Unmet> {
    let hints = &all_hints.domain;
    require! {
        "domain_attr->caps": is_within(hints.caps, DOMAIN_CAPS),
        "domain_attr->cq_cnt": hints.cq_cnt <= MAX_CQS,
        "domain_attr->ep_cnt": hints.ep_cnt <= MAX_VIS,
        "domain_attr->tx_ctx_cnt": hints.tx_ctx_cnt <= MAX_VIS,
        "domain_attr->rx_ctx_cnt": hints.rx_ctx_cnt <= MAX_VIS,
        "domain_attr->max_ep_tx_ctx": hints.max_ep_tx_ctx <= 1,
        "domain_attr->max_ep_rx_ctx": hints.max_ep_rx_ctx <= 1,
        "domain_attr->max_ep_stx_ctx": hints.max_ep_stx_ctx == 0,
        "domain_attr->max_ep_srx_ctx": hints.max_ep_srx_ctx == 0,
        "domain_attr->cntr_cnt": hints.cntr_cnt == 0,
        "domain_attr->mr_iov_limit": hints.mr_iov_limit <= 1,
        "domain_attr->auth_key_size": hints.auth_key_size == 0,
        "domain_attr->mr_cnt": hints.mr_cnt <= MAX_REGIONS,
    }
    Ok(fi_domain_attr {
        threading: or_default(hints.threading, FI_THREAD_SAFE),
        control_progress: or_default(hints.control_progress, FI_PROGRESS_AUTO),
        data_progress: or_default(hints.data_progress, FI_PROGRESS_MANUAL),
        resource_mgmt: or_default(hints.resource_mgmt, FI_RM_ENABLED),
        av_type: hints.av_type,
        mr_mode: offer_mr_mode(all_hints, caps)?,
        mr_key_size: size_of::<vipl::provider::MemHandle>(),
        cq_data_size: CQ_DATA_SIZE,
        cq_cnt: MAX_CQS,
        ep_cnt: MAX_VIS,
        tx_ctx_cnt: MAX_VIS,
        rx_ctx_cnt: MAX_VIS,
        max_ep_tx_ctx: 1,
        max_ep_rx_ctx: 1,
        mr_iov_limit: 1,
        caps: DOMAIN_CAPS,
        max_err_data: MAX_DATA,
        mr_cnt: MAX_REGIONS,
        ..Default::default()
    })
}
