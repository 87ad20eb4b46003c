/* What the provider says that it offers, and how it refuses the rest. */
#include "rig.h"

#define CHECK_REFUSED(change)                                              \
    do {                                                                   \
        struct fi_info *hints = new_hints(), *info;                        \
        hints->change;                                                     \
        if (get_info(hints, &info) != -FI_ENODATA)                         \
            FAIL("the hint %s was not refused", #change);                  \
    } while (0)

CASE_ON(shm, a_hint_that_cannot_be_met_finds_nothing)
{
    CHECK_REFUSED(caps |= FI_TAGGED);
    CHECK_REFUSED(caps |= FI_ATOMIC);
    CHECK_REFUSED(caps |= FI_MULTI_RECV);
    CHECK_REFUSED(caps |= FI_FENCE);
    CHECK_REFUSED(caps |= FI_HMEM);
    CHECK_REFUSED(addr_format = FI_SOCKADDR_IB);
    CHECK_REFUSED(ep_attr->type = FI_EP_DGRAM);
    CHECK_REFUSED(ep_attr->rx_ctx_cnt = FI_SHARED_CONTEXT);
    CHECK_REFUSED(tx_attr->msg_order = FI_ORDER_WAR);
    CHECK_REFUSED(tx_attr->op_flags = FI_COMMIT_COMPLETE);
    CHECK_REFUSED(tx_attr->inject_size = 4096);
    CHECK_REFUSED(tx_attr->iov_limit = 5);
    CHECK_REFUSED(rx_attr->size = 1 << 20);
    CHECK_REFUSED(domain_attr->cq_data_size = 8);
    CHECK_REFUSED(domain_attr->cntr_cnt = 1);
    CHECK_REFUSED(domain_attr->mr_mode &= ~FI_MR_LOCAL);
    CHECK_REFUSED(domain_attr->mr_mode &= ~FI_MR_PROV_KEY);
    CHECK_REFUSED(domain_attr->name = strdup("other"));
    CHECK_REFUSED(domain_attr->data_progress = FI_PROGRESS_AUTO; hints->ep_attr->max_order_raw_size = 16 * MIB);
    CHECK_REFUSED(domain_attr->data_progress = FI_PROGRESS_AUTO; hints->ep_attr->max_order_waw_size = 16 * MIB);
}

CASE_ON(shm, the_offer_follows_the_hints)
{
    struct fi_info *hints = new_hints(), *info;
    hints->caps = FI_MSG | FI_SEND;
    hints->mode = 0;
    hints->domain_attr->mr_mode = FI_MR_LOCAL;
    CHECK_EQ(get_info(hints, &info), 0);
    CHECK_EQ(info->caps, FI_MSG | FI_SEND | FI_LOCAL_COMM | FI_REMOTE_COMM);
    CHECK_EQ(info->mode, 0);
    CHECK_EQ(info->domain_attr->cq_data_size, 4);
    CHECK(info->ep_attr->max_msg_size == SIZE_MAX);

    hints = new_hints();
    hints->mode = 0;
    hints->domain_attr->data_progress = FI_PROGRESS_AUTO;
    CHECK_EQ(get_info(hints, &info), 0);
    CHECK_EQ(info->domain_attr->cq_data_size, 0);
    CHECK_EQ(info->ep_attr->max_msg_size, 16 * MIB - 1);

    hints = new_hints();
    hints->caps = FI_TAGGED;
    hints->ep_attr->type = FI_EP_RDM;
    CHECK_EQ(get_info(hints, &info), 0);
    CHECK_CONTAINS(info->fabric_attr->prov_name, "vipl;ofi_rxm");
}

CASE_ON(shm, a_node_and_a_service_become_addresses)
{
    struct fi_info *hints = new_hints(), *info;
    struct sockaddr_in expected = loopback(7000);
    uint32_t version = FI_VERSION(1, 17);
    CHECK_EQ(fi_getinfo(version, "127.0.0.1", "7000", 0, hints, &info), 0);
    CHECK_EQ(memcmp(info->dest_addr, &expected, sizeof expected), 0);
    CHECK_EQ(fi_getinfo(version, NULL, "7000", FI_SOURCE, hints, &info), 0);
    CHECK_EQ(memcmp(info->src_addr, &expected, sizeof expected), 0);
    CHECK_EQ(info->dest_addr, NULL);
    CHECK_EQ(fi_getinfo(version, "192.0.2.1", "7000", FI_SOURCE, hints, &info), -FI_ENODATA);
    CHECK_EQ(fi_getinfo(version, "localhost", "7000", FI_NUMERICHOST, hints, &info), -FI_ENODATA);
}

CASE_ON(shm, a_bad_setting_is_named_in_libfabrics_log)
{
    struct fi_info *info;
    char log[8192];
    setenv("FI_LOG_LEVEL", "warn", 1);
    setenv("VIPL_LOG", "off", 1);
    setenv("VIPL_TRANSPORTS", "pigeon", 1);
    int original = dup(STDERR_FILENO);
    dup2(open("fabric.log", O_WRONLY | O_CREAT, 0600), STDERR_FILENO);
    int result = get_info(new_hints(), &info);
    dup2(original, STDERR_FILENO);
    CHECK_EQ(result, -FI_ENODATA);
    CHECK(read_text("fabric.log", log, sizeof log));
    CHECK_CONTAINS(log, ":vipl:core:");
    CHECK_CONTAINS(log, "VIPL_TRANSPORTS");
}

CASE_ON(shm, what_is_not_supported_says_so)
{
    End e = connect_ends(stay_idle);
    struct fid_cntr *counter;
    struct fid_cq *cq;
    struct fi_cntr_attr counter_attr = {0};
    struct fi_cq_attr cq_attr = {.wait_obj = FI_WAIT_MUTEX_COND};
    struct iovec iov = {e.arena, 8};
    struct fi_msg message = {.msg_iov = &iov, .desc = &e.desc, .iov_count = 1};
    CHECK_EQ(fi_tsend(e.ep, e.arena, 8, e.desc, 0, 0, NULL), -FI_ENOSYS);
    CHECK_EQ(fi_atomic(e.ep, e.arena, 1, e.desc, 0, 0, 0, FI_UINT64, FI_SUM, NULL), -FI_ENOSYS);
    CHECK_EQ(fi_cancel(&e.ep->fid, NULL), -FI_ENOSYS);
    CHECK_EQ(fi_cntr_open(e.domain, &counter_attr, &counter, NULL), -FI_ENOSYS);
    CHECK_EQ(fi_cq_open(e.domain, &cq_attr, &cq, NULL), -FI_ENOSYS);
    CHECK_EQ(fi_sendmsg(e.ep, &message, FI_MATCH_COMPLETE), -FI_EBADFLAGS);
    CHECK_EQ(fi_recvmsg(e.ep, &message, FI_MULTI_RECV), -FI_EBADFLAGS);
    CHECK_EQ(fi_inject(e.ep, e.arena, e.info->tx_attr->inject_size + 1, 0), -FI_EMSGSIZE);
    CHECK_EQ(fi_send(e.ep, e.arena, MIB, NULL, 0, NULL), -FI_EINVAL);
    CHECK_EQ(fi_close(&e.cq->fid), -FI_EBUSY);
    CHECK_EQ(fi_close(&e.eq->fid), -FI_EBUSY);
    CHECK_EQ(fi_close(&e.domain->fid), -FI_EBUSY);
    CHECK_EQ(fi_close(&e.fabric->fid), -FI_EBUSY);
    finish_ends(&e);
}
