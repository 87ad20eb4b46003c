/* Two processes with a connected endpoint each, through libfabric's own calls. */
#ifndef RIG_H
#define RIG_H

#include "../support/c/cases.h"

#include <arpa/inet.h>
#include <poll.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

enum { MIB = 1 << 20, ARENA = 100 * MIB };

#define ALL_ACCESS (FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE)
#define CONTEXT(number) ((void *)(uintptr_t)(number))

typedef struct {
    Peer peer;
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_eq *eq;
    struct fid_cq *cq, *recv_cq;
    struct fid_pep *pep;
    struct fid_ep *ep;
    /* The arena is registered with every right. The peer's lies at `remote`. */
    char *arena;
    struct fid_mr *mr;
    void *desc;
    uint64_t remote, remote_key;
} End;

typedef struct {
    fid_t fid;
    struct fi_info *info;
    char data[256];
    long data_len;
} Event;

/* Added to the flags with which each endpoint is bound to its completion queue. */
static uint64_t bind_flags;

/* Whether receives are reported on `recv_cq`, and not on `cq`. */
static bool has_recv_cq;

static inline struct fi_info *new_hints(void)
{
    struct fi_info *hints = fi_allocinfo();
    hints->caps = FI_MSG | FI_RMA;
    hints->mode = FI_RX_CQ_DATA;
    hints->ep_attr->type = FI_EP_MSG;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    hints->fabric_attr->prov_name = strdup("vipl");
    return hints;
}

static inline int get_info(struct fi_info *hints, struct fi_info **info)
{
    int result = fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, info);
    fi_freeinfo(hints);
    return result;
}

static inline End open_end(Peer peer)
{
    End e = {.peer = peer};
    struct fi_eq_attr eq = {.wait_obj = FI_WAIT_FD, .flags = FI_WRITE};
    struct fi_cq_attr cq = {.wait_obj = FI_WAIT_FD, .format = FI_CQ_FORMAT_DATA};
    CHECK_EQ(get_info(new_hints(), &e.info), 0);
    CHECK_EQ(fi_fabric(e.info->fabric_attr, &e.fabric, NULL), 0);
    CHECK_EQ(fi_eq_open(e.fabric, &eq, &e.eq, NULL), 0);
    CHECK_EQ(fi_domain(e.fabric, e.info, &e.domain, NULL), 0);
    CHECK_EQ(fi_cq_open(e.domain, &cq, &e.cq, NULL), 0);
    if (has_recv_cq)
        CHECK_EQ(fi_cq_open(e.domain, &cq, &e.recv_cq, NULL), 0);
    e.arena = calloc(ARENA, 1);
    CHECK_EQ(fi_mr_reg(e.domain, e.arena, ARENA, ALL_ACCESS, 0, 0, 0, &e.mr, NULL), 0);
    e.desc = fi_mr_desc(e.mr);
    return e;
}

static inline void close_end(End *e)
{
    if (e->ep)
        CHECK_EQ(fi_close(&e->ep->fid), 0);
    if (e->pep)
        CHECK_EQ(fi_close(&e->pep->fid), 0);
    CHECK_EQ(fi_close(&e->mr->fid), 0);
    if (has_recv_cq)
        CHECK_EQ(fi_close(&e->recv_cq->fid), 0);
    CHECK_EQ(fi_close(&e->cq->fid), 0);
    CHECK_EQ(fi_close(&e->domain->fid), 0);
    CHECK_EQ(fi_close(&e->eq->fid), 0);
    CHECK_EQ(fi_close(&e->fabric->fid), 0);
    fi_freeinfo(e->info);
    free(e->arena);
}

static inline void open_ep(End *e, struct fi_info *info)
{
    CHECK_EQ(fi_endpoint(e->domain, info, &e->ep, e), 0);
    CHECK_EQ(fi_ep_bind(e->ep, &e->eq->fid, 0), 0);
    CHECK_EQ(fi_ep_bind(e->ep, &e->cq->fid, FI_SEND | (has_recv_cq ? 0 : FI_RECV) | bind_flags), 0);
    if (has_recv_cq)
        CHECK_EQ(fi_ep_bind(e->ep, &e->recv_cq->fid, FI_RECV | bind_flags), 0);
    CHECK_EQ(fi_enable(e->ep), 0);
}

static inline struct sockaddr_in loopback(uint16_t port)
{
    return (struct sockaddr_in){AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {0}};
}

/* Returns the port. */
static inline uint16_t start_listening(End *e)
{
    struct sockaddr_in name;
    size_t len = sizeof name;
    CHECK_EQ(fi_passive_ep(e->fabric, e->info, &e->pep, NULL), 0);
    CHECK_EQ(fi_pep_bind(e->pep, &e->eq->fid, 0), 0);
    CHECK_EQ(fi_listen(e->pep), 0);
    CHECK_EQ(fi_getname(&e->pep->fid, &name, &len), 0);
    return ntohs(name.sin_port);
}

static inline void start_connecting(End *e, uint16_t port, const char *text)
{
    struct sockaddr_in address = loopback(port);
    open_ep(e, e->info);
    CHECK_EQ(fi_connect(e->ep, &address, text, strlen(text)), 0);
}

static inline Event next_event(End *e, uint32_t expected)
{
    Event event = {0};
    uint32_t kind;
    long len = fi_eq_sread(e->eq, &kind, &event, offsetof(Event, data_len), PATIENCE_MS, 0);
    if (len < 0)
        FAIL("no event %u: %s", expected, fi_strerror(-len));
    CHECK_EQ(kind, expected);
    event.data_len = len - offsetof(Event, data);
    return event;
}

static inline struct fi_eq_err_entry next_failure(End *e)
{
    Event event;
    uint32_t kind;
    struct fi_eq_err_entry error = {0};
    CHECK_EQ(fi_eq_sread(e->eq, &kind, &event, sizeof event, PATIENCE_MS, 0), -FI_EAVAIL);
    CHECK_EQ(fi_eq_readerr(e->eq, &error, 0), sizeof error);
    return error;
}

static inline struct fi_cq_data_entry completed(End *e, long context)
{
    struct fi_cq_data_entry entry;
    CHECK_EQ(fi_cq_sread(e->cq, &entry, 1, NULL, PATIENCE_MS), 1);
    CHECK_EQ(entry.op_context, context);
    return entry;
}

static inline struct fi_cq_err_entry next_error(End *e)
{
    struct fi_cq_data_entry entry;
    struct fi_cq_err_entry error = {0};
    CHECK_EQ(fi_cq_sread(e->cq, &entry, 1, NULL, PATIENCE_MS), -FI_EAVAIL);
    CHECK_EQ(fi_cq_readerr(e->cq, &error, 0), 1);
    return error;
}

static inline void check_nothing_completes(End *e, int milliseconds)
{
    struct fi_cq_data_entry entry;
    CHECK_EQ(fi_cq_sread(e->cq, &entry, 1, NULL, milliseconds), -FI_EAGAIN);
}

static inline void exchange_keys(End *e)
{
    tell(e->peer, (uintptr_t)e->arena);
    tell(e->peer, fi_mr_key(e->mr));
    e->remote = hear(e->peer);
    e->remote_key = hear(e->peer);
}

/* Starts a process that connects, runs `client` and closes. The result is the server's end. */
static inline End connect_ends(void (*client)(End *))
{
    Peer peer = fork_peer();
    End e = open_end(peer.pid == 0 ? parent : peer);
    if (peer.pid == 0) {
        alarm(DEADLINE_S);
        start_connecting(&e, hear(parent), "");
    } else {
        tell(peer, start_listening(&e));
        Event request = next_event(&e, FI_CONNREQ);
        open_ep(&e, request.info);
        fi_freeinfo(request.info);
        CHECK_EQ(fi_accept(e.ep, NULL, 0), 0);
    }
    next_event(&e, FI_CONNECTED);
    exchange_keys(&e);
    if (peer.pid > 0)
        return e;
    client(&e);
    hear(parent);
    close_end(&e);
    exit(0);
}

static inline void finish_ends(End *server)
{
    tell(server->peer, 0);
    JOIN(server->peer);
    close_end(server);
}

static inline void stay_idle(End *e)
{
    (void)e;
}

static inline void stop_peer(Peer peer)
{
    int status;
    CHECK_EQ(kill(peer.pid, SIGSTOP), 0);
    CHECK_EQ(waitpid(peer.pid, &status, WUNTRACED), peer.pid);
}

/* It does not repeat within a message, so a piece in the wrong place shows. */
static inline char pattern_at(size_t place, int seed)
{
    return (char)((place * 2654435761u >> 13) + (place >> 20) + seed);
}

static inline void write_pattern(char *bytes, size_t len, int seed)
{
    for (size_t place = 0; place < len; place++)
        bytes[place] = pattern_at(place, seed);
}

static inline void check_pattern(const char *bytes, size_t len, int seed)
{
    for (size_t place = 0; place < len; place++)
        if (bytes[place] != pattern_at(place, seed))
            FAIL("byte %zu of %zu is wrong", place, len);
}

#endif
