/*
 * The libfabric provider `shim`, which has every awkward habit that the sources of efa and cxi show.
 * It carries messages between the processes of one host, by Unix datagrams, and aborts a process that
 * breaks one of its rules.
 *
 *   efa-direct  Sends pass each other, and have at most 8 KiB. It demands FI_CONTEXT2 and writes there,
 *               and demands FI_MR_LOCAL. A message waits until the receiver has posted for it.
 *   efa         It has no wait object, and aborts without an event queue. A send reads its buffer
 *               late, and one to a dead peer never finishes. It is not thread-safe.
 *   cxi         Nothing moves unless the queue is read. A region is bound to an enabled endpoint, and
 *               that endpoint cannot close before it. Addresses are not those of IP.
 *
 * SHIM_FAULT=NAME gives it a fault from the start, and SHIM_FAULT=NAME:FILE while that file exists.
 *   loses    Sends succeed, and never arrive.        changes  The last byte of a long send is changed.
 *   fails    Sends finish with an error.             refuses  No region can be registered.
 *   resets   Sends finish as if the peer had gone.   sets     It sets a variable as it starts, like cxi.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/providers/fi_prov.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { LONGEST = 8192, QUEUE = 256, PEERS = 1024, NAME_LEN = 32 };

#define MODES (FI_CONTEXT | FI_CONTEXT2 | FI_ASYNC_IOV | FI_RX_CQ_DATA)
#define MR_MODES (FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT)
#define CAPS (FI_MSG | FI_SEND | FI_RECV | FI_LOCAL_COMM | FI_REMOTE_COMM)

#define RULE(condition)                                                    \
    do {                                                                   \
        if (!(condition)) {                                                \
            fprintf(stderr, "shim: a rule is broken: %s\n", #condition);   \
            abort();                                                       \
        }                                                                  \
    } while (0)

typedef struct {
    char *bytes;
    size_t len;
    fi_addr_t to;
    void *context;
} Operation;

/* A domain has one object of each other kind, so their state is here too. */
typedef struct {
    struct fid_domain domain;
    struct fid_ep ep;
    struct fid_cq cq;
    struct fid_av av;
    atomic_bool is_in_call;
    int children, bound_regions, socket;
    unsigned bound_classes, seed;
    bool is_enabled;
    char name[NAME_LEN], peers[PEERS][NAME_LEN];
    int peer_count, send_count, receive_count;
    Operation sends[QUEUE], receives[QUEUE];
    void *failed_context;
} Domain;

typedef struct {
    struct fid_mr mr;
    Domain *domain;
    char *start;
    size_t len;
    bool is_bound, is_enabled;
} Region;

#define DOMAIN_OF(object, member) ((Domain *)((char *)(object) - offsetof(Domain, member)))

static bool has_fault(const char *name)
{
    const char *fault = getenv("SHIM_FAULT");
    if (!fault || strncmp(fault, name, strlen(name)) != 0)
        return false;
    const char *file = strchr(fault, ':');
    return !file || access(file + 1, F_OK) == 0;
}

static void enter(Domain *d)
{
    RULE(!atomic_exchange(&d->is_in_call, true));
}

static ssize_t leave(Domain *d, ssize_t result)
{
    d->is_in_call = false;
    return result;
}

/* Transfers */

static struct sockaddr_un socket_name(const char *name)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    memcpy(address.sun_path + 1, name, NAME_LEN);
    return address;
}

static ssize_t post(Domain *d, Operation *queue, int *count, Operation operation, const Region *region)
{
    enter(d);
    RULE(d->is_enabled && operation.context && region && region->is_enabled);
    RULE(operation.bytes >= region->start && operation.bytes + operation.len <= region->start + region->len);
    if (*count == QUEUE || rand_r(&d->seed) % 64 == 0)
        return leave(d, -FI_EAGAIN);
    memset(operation.context, 0xa5, sizeof(struct fi_context2));
    queue[(*count)++] = operation;
    return leave(d, 0);
}

static ssize_t post_send(struct fid_ep *ep, const void *bytes, size_t len, void *desc, fi_addr_t to, void *context)
{
    Domain *d = DOMAIN_OF(ep, ep);
    RULE(len <= LONGEST && to < (fi_addr_t)d->peer_count);
    return post(d, d->sends, &d->send_count, (Operation){(char *)bytes, len, to, context}, desc);
}

static ssize_t post_receive(struct fid_ep *ep, void *bytes, size_t len, void *desc, fi_addr_t from, void *context)
{
    Domain *d = DOMAIN_OF(ep, ep);
    return post(d, d->receives, &d->receive_count, (Operation){bytes, len, from, context}, desc);
}

static bool try_send(Domain *d, Operation send)
{
    char packet[LONGEST];
    struct sockaddr_un to = socket_name(d->peers[send.to]);
    memcpy(packet, send.bytes, send.len);
    if (send.len == LONGEST && has_fault("changes"))
        packet[LONGEST - 1]++;
    return has_fault("loses") || sendto(d->socket, packet, send.len, 0, (void *)&to, sizeof to) >= 0;
}

static void *finish(Operation *queue, int *count, int index)
{
    const unsigned char *scratch = queue[index].context;
    RULE(scratch[0] == 0xa5 && scratch[sizeof(struct fi_context2) - 1] == 0xa5);
    queue[index] = queue[--*count];
    return (void *)scratch;
}

static ssize_t read_cq(struct fid_cq *cq, void *buffer, size_t room)
{
    Domain *d = DOMAIN_OF(cq, cq);
    struct fi_cq_msg_entry *entries = buffer;
    size_t count = 0;
    enter(d);
    if (!d->failed_context && d->send_count > 0 && (has_fault("fails") || has_fault("resets")))
        d->failed_context = finish(d->sends, &d->send_count, 0);
    if (d->failed_context)
        return leave(d, -FI_EAVAIL);
    for (int tries = 0; tries < 8 && d->send_count > 0 && count < room; tries++) {
        int index = rand_r(&d->seed) % d->send_count;
        if (try_send(d, d->sends[index]))
            entries[count++] = (struct fi_cq_msg_entry){finish(d->sends, &d->send_count, index), FI_SEND, 0};
    }
    while (d->receive_count > 0 && count < room) {
        int index = rand_r(&d->seed) % d->receive_count;
        ssize_t len = recv(d->socket, d->receives[index].bytes, d->receives[index].len, MSG_TRUNC);
        if (len < 0)
            break;
        RULE((size_t)len <= d->receives[index].len);
        entries[count++] = (struct fi_cq_msg_entry){finish(d->receives, &d->receive_count, index), FI_RECV, len};
    }
    return leave(d, count > 0 ? (ssize_t)count : -FI_EAGAIN);
}

static ssize_t read_error(struct fid_cq *cq, struct fi_cq_err_entry *entry, uint64_t flags)
{
    Domain *d = DOMAIN_OF(cq, cq);
    RULE(d->failed_context && entry->err_data_size == 0);
    int error = has_fault("resets") ? FI_ENOTCONN : FI_EIO;
    *entry = (struct fi_cq_err_entry){.op_context = d->failed_context, .flags = FI_SEND, .err = error};
    d->failed_context = NULL;
    return 1;
}

/* Regions */

static int close_region(struct fid *fid)
{
    Region *region = (Region *)fid;
    region->domain->bound_regions -= region->is_bound;
    region->domain->children--;
    free(region);
    return 0;
}

static int bind_region(struct fid *fid, struct fid *ep, uint64_t flags)
{
    Region *region = (Region *)fid;
    RULE(ep == &region->domain->ep.fid && region->domain->is_enabled && !region->is_bound);
    region->is_bound = true;
    region->domain->bound_regions++;
    return 0;
}

static int enable_region(struct fid *fid, int command, void *argument)
{
    Region *region = (Region *)fid;
    RULE(command == FI_ENABLE && region->is_bound);
    region->is_enabled = true;
    return 0;
}

static int open_region(struct fid *domain, const void *start, size_t len, uint64_t access, uint64_t offset,
                       uint64_t key, uint64_t flags, struct fid_mr **result, void *context)
{
    static struct fi_ops ops = {sizeof ops, close_region, bind_region, enable_region};
    RULE((access & (FI_REMOTE_READ | FI_REMOTE_WRITE)) == 0);
    if (has_fault("refuses"))
        return -FI_ENOMEM;
    Region *region = malloc(sizeof *region);
    *region = (Region){{{FI_CLASS_MR, context, &ops}, region}, (Domain *)domain, (char *)start, len};
    region->domain->children++;
    *result = &region->mr;
    return 0;
}

/* The other objects. A domain's have that domain as their context. */

static int close_child(struct fid *fid)
{
    Domain *d = fid->context;
    RULE(d->socket < 0);
    d->children--;
    return 0;
}

static int close_endpoint(struct fid *fid)
{
    Domain *d = fid->context;
    RULE(d->bound_regions == 0);
    close(d->socket);
    d->socket = -1;
    return close_child(fid);
}

static int bind_endpoint(struct fid *fid, struct fid *other, uint64_t flags)
{
    ((Domain *)fid->context)->bound_classes |= 1u << other->fclass;
    return 0;
}

static int enable_endpoint(struct fid *fid, int command, void *argument)
{
    Domain *d = fid->context;
    RULE(command == FI_ENABLE);
    RULE(d->bound_classes == (1u << FI_CLASS_AV | 1u << FI_CLASS_CQ | 1u << FI_CLASS_EQ));
    d->is_enabled = true;
    return 0;
}

static int get_name(struct fid *fid, void *name, size_t *len)
{
    Domain *d = fid->context;
    RULE(d->is_enabled && *len >= NAME_LEN);
    memcpy(name, d->name, *len = NAME_LEN);
    return 0;
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **result, void *context)
{
    static struct fi_ops ops = {sizeof ops, close_endpoint, bind_endpoint, enable_endpoint};
    static struct fi_ops_cm cm = {sizeof cm, .getname = get_name};
    static struct fi_ops_msg msg = {sizeof msg, .recv = post_receive, .send = post_send};
    Domain *d = (Domain *)domain;
    RULE(d->socket < 0 && getrandom(d->name, NAME_LEN, 0) == NAME_LEN);
    struct sockaddr_un name = socket_name(d->name);
    d->socket = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (d->socket < 0)
        return -errno;
    RULE(bind(d->socket, (void *)&name, sizeof name) == 0);
    memcpy(&d->seed, d->name, sizeof d->seed);
    d->ep = (struct fid_ep){{FI_CLASS_EP, d, &ops}, .cm = &cm, .msg = &msg};
    d->children++;
    *result = &d->ep;
    return 0;
}

static struct fi_ops child_ops = {sizeof child_ops, close_child};

static int open_cq(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **result, void *context)
{
    static struct fi_ops_cq ops = {sizeof ops, .read = read_cq, .readerr = read_error};
    Domain *d = (Domain *)domain;
    RULE(attr->format == FI_CQ_FORMAT_MSG);
    if (attr->wait_obj != FI_WAIT_NONE)
        return -FI_ENOSYS;
    d->cq = (struct fid_cq){{FI_CLASS_CQ, d, &child_ops}, &ops};
    d->children++;
    *result = &d->cq;
    return 0;
}

static int insert(struct fid_av *av, const void *name, size_t count, fi_addr_t *result, uint64_t flags, void *context)
{
    Domain *d = DOMAIN_OF(av, av);
    enter(d);
    RULE(count == 1 && d->peer_count < PEERS);
    for (int peer = 0; peer < d->peer_count; peer++)
        RULE(memcmp(d->peers[peer], name, NAME_LEN) != 0);
    memcpy(d->peers[d->peer_count], name, NAME_LEN);
    *result = d->peer_count++;
    return leave(d, 1);
}

static int open_av(struct fid_domain *domain, struct fi_av_attr *attr, struct fid_av **result, void *context)
{
    static struct fi_ops_av ops = {sizeof ops, .insert = insert};
    Domain *d = (Domain *)domain;
    d->av = (struct fid_av){{FI_CLASS_AV, d, &child_ops}, &ops};
    d->children++;
    *result = &d->av;
    return 0;
}

static int close_plain(struct fid *fid)
{
    RULE(fid->fclass != FI_CLASS_DOMAIN || ((Domain *)fid)->children == 0);
    free(fid);
    return 0;
}

static struct fi_ops plain_ops = {sizeof plain_ops, close_plain};

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **result, void *context)
{
    static struct fi_ops_domain ops = {sizeof ops, .av_open = open_av, .cq_open = open_cq, .endpoint = open_endpoint};
    static struct fi_ops_mr mr = {sizeof mr, .reg = open_region};
    Domain *d = calloc(1, sizeof *d);
    d->domain = (struct fid_domain){{FI_CLASS_DOMAIN, context, &plain_ops}, &ops, &mr};
    d->socket = -1;
    *result = &d->domain;
    return 0;
}

static int open_eq(struct fid_fabric *fabric, struct fi_eq_attr *attr, struct fid_eq **result, void *context)
{
    *result = malloc(sizeof **result);
    **result = (struct fid_eq){{FI_CLASS_EQ, context, &plain_ops}};
    return 0;
}

static int open_fabric(struct fi_fabric_attr *attr, struct fid_fabric **result, void *context)
{
    static struct fi_ops_fabric ops = {sizeof ops, .domain = open_domain, .eq_open = open_eq};
    *result = malloc(sizeof **result);
    **result = (struct fid_fabric){{FI_CLASS_FABRIC, context, &plain_ops}, &ops};
    return 0;
}

static bool can_meet(const struct fi_info *hints)
{
    const struct fi_domain_attr *domain = hints->domain_attr;
    return hints->ep_attr->type == FI_EP_RDM && hints->ep_attr->max_msg_size <= LONGEST
        && (hints->caps & ~CAPS) == 0 && (hints->mode & MODES) == MODES
        && (domain->mr_mode & MR_MODES) == MR_MODES && domain->threading == FI_THREAD_DOMAIN
        && domain->data_progress != FI_PROGRESS_AUTO && domain->control_progress != FI_PROGRESS_AUTO
        && domain->cq_data_size == 0 && hints->tx_attr->msg_order == 0 && hints->rx_attr->msg_order == 0
        && hints->tx_attr->size <= QUEUE && hints->rx_attr->size <= QUEUE;
}

static int get_info(uint32_t version, const char *node, const char *service, uint64_t flags,
                    const struct fi_info *hints, struct fi_info **result)
{
    if (!hints || !can_meet(hints))
        return -FI_ENODATA;
    struct fi_info *info = *result = fi_allocinfo();
    info->caps = CAPS;
    info->mode = MODES;
    info->addr_format = FI_ADDR_EFA;
    info->ep_attr->type = FI_EP_RDM;
    info->ep_attr->max_msg_size = LONGEST;
    info->domain_attr->mr_mode = MR_MODES;
    info->domain_attr->name = strdup("shim0");
    info->fabric_attr->name = strdup("shim");
    return 0;
}

struct fi_provider *fi_prov_ini(void)
{
    static struct fi_provider provider = {1, .name = "shim", .getinfo = get_info, .fabric = open_fabric};
    provider.fi_version = fi_version();
    if (has_fault("sets"))
        setenv("SHIM_HAS_STARTED", "yes", 0);
    return &provider;
}
