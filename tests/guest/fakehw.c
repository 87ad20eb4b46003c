/* Makes Soft-RoCE keep to the limits and habits of another family of RDMA devices, and counts calls.
 * tests/guest/run builds it and preloads it. It reads its settings whenever a device is opened.
 *
 *   FAKEHW=NAME          a row of `families`. Unset, nothing is changed and calls are only counted.
 *   FAKEHW_PATH_MTU=N    a switch on the path drops every packet with more than N bytes of data
 *   FAKEHW_CORRUPT=N     the device changes a byte of each message that has N bytes or more
 *   FAKEHW_OLD_KERNEL=1  the kernel does not copy pinned pages at a fork
 *
 * It covers the classic verbs. It does not imitate speed, sysfs or InfiniBand addressing. The figures
 * are from the drivers in Linux 6.12 and the providers in rdma-core 65. Where a limit is unknown or
 * above Soft-RoCE's, Soft-RoCE's stands. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#undef ibv_reg_mr
#undef ibv_reg_mr_iova
#undef ibv_query_port

enum {
    NO_RC = 1,
    NO_SRQ = 2,
    NO_WINDOWS = 4,
    NO_ATOMICS = 8,
    IGNORES_INLINE = 16,        /* takes any inline size, and then reads the data through its lkey */
    GRANTS_NO_INLINE = 32,      /* and says so in cap.max_inline_data */
    IMMEDIATE_MEANS_WRITE = 64, /* a send with immediate data completes as IBV_WC_RECV_RDMA_WITH_IMM */
    IGNORES_QP_RIGHTS = 128,    /* every queue pair allows RDMA, whatever its access flags */
    SHALLOW = 256,              /* short queues and messages, and one read in flight */
};

enum { SHALLOW_DEPTH = 12, SHALLOW_ENTRIES = 512, SHALLOW_MESSAGE = 256 << 10 };

static const struct family {
    const char *name;
    unsigned inline_size, send_sges, recv_sges, habits;
} families[] = {
    { "rxe", 512, 32, 32, 0 },
    { "bnxt_re", 96, 6, 6, NO_WINDOWS | IGNORES_QP_RIGHTS },
    { "efa", 32, 32, 32, NO_RC | NO_SRQ | NO_WINDOWS | NO_ATOMICS },
    { "erdma", 96, 6, 1, NO_SRQ | NO_WINDOWS },
    { "hfi1", 0, 32, 32, IGNORES_INLINE | GRANTS_NO_INLINE | NO_WINDOWS },
    { "irdma", 101, 13, 13, NO_SRQ | NO_ATOMICS | IGNORES_QP_RIGHTS },
    /* The first generation of the cards, with rdma-core 37 to 43. */
    { "irdma-old", 48, 3, 3, NO_SRQ | NO_ATOMICS | IGNORES_QP_RIGHTS | IMMEDIATE_MEANS_WRITE },
    { "mana", 0, 32, 32, IGNORES_INLINE | NO_SRQ | NO_WINDOWS | NO_ATOMICS | IGNORES_QP_RIGHTS },
    { "qedr", 256, 4, 4, NO_WINDOWS },
    /* No real device: the worst of each of the others, with the least that firmware might grant. */
    { "poorest", 0, 1, 1,
      IGNORES_INLINE | NO_SRQ | NO_WINDOWS | NO_ATOMICS | IGNORES_QP_RIGHTS | IMMEDIATE_MEANS_WRITE | SHALLOW },
};

/* tests/guest/rig.rs has the same fields. The last three are of the latest connection. */
struct {
    _Atomic long reg_mr, alloc_pd, create_cq, create_qp, timely_fork_init, service_level, traffic_class, gid_index;
} fakehw_counts;

static const struct family *family = families;
static unsigned widest_packet, corrupts_from;
static struct ibv_context_ops real_ops;

static int has_habit(unsigned habit) { return family->habits & habit; }
static unsigned number_in(const char *name) { return atoi(getenv(name) ?: "0"); }

static void *refuse(int why)
{
    errno = why;
    return NULL;
}

static void lower(int *limit, unsigned to)
{
    if ((unsigned)*limit > to)
        *limit = to;
}

/* ---- Getting between the program and libibverbs ---- */

static void *real_dlopen(const char *name, int flags)
{
    return ((typeof(dlopen) *)dlsym(RTLD_NEXT, "dlopen"))(name, flags);
}

static void *libibverbs(void) { return real_dlopen("libibverbs.so.1", RTLD_NOW | RTLD_GLOBAL); }

#define REAL(name) ({ static typeof(name) *_Atomic known; if (!known) known = dlsym(libibverbs(), #name); known; })

/* A look-up in the library's own handle would pass us by. One in the program's handle finds us first. */
void *dlopen(const char *name, int flags)
{
    if (!name || !strstr(name, "libibverbs.so"))
        return real_dlopen(name, flags);
    return libibverbs() ? real_dlopen(NULL, RTLD_NOW) : NULL;
}

/* ---- The data path ---- */

static int is_too_wide(struct ibv_qp *qp, size_t length)
{
    struct ibv_qp_attr now;
    struct ibv_qp_init_attr made;
    return widest_packet && length > widest_packet && !REAL(ibv_query_qp)(qp, &now, IBV_QP_PATH_MTU, &made)
        && 128u << now.path_mtu > widest_packet;
}

static int post_one(struct ibv_qp *qp, struct ibv_send_wr request)
{
    struct ibv_send_wr *bad;
    size_t length = 0;
    for (int i = 0; i < request.num_sge; i++) {
        if (has_habit(GRANTS_NO_INLINE) && request.sg_list[i].length && !request.sg_list[i].lkey)
            return EINVAL;
        length += request.sg_list[i].length;
    }
    if (has_habit(IGNORES_INLINE))
        request.send_flags &= ~IBV_SEND_INLINE;
    int is_atomic = request.opcode == IBV_WR_ATOMIC_CMP_AND_SWP || request.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
    if ((unsigned)request.num_sge > family->send_sges || (is_atomic && has_habit(NO_ATOMICS))
        || (request.send_flags & IBV_SEND_INLINE && length > family->inline_size)
        || (has_habit(SHALLOW) && length > SHALLOW_MESSAGE))
        return EINVAL;
    if (corrupts_from && length >= corrupts_from)
        ((char *)(uintptr_t)request.sg_list[0].addr)[corrupts_from - 1]++;
    /* A real device would retry for some seconds first. */
    if (is_too_wide(qp, length))
        REAL(ibv_modify_qp)(qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE);
    request.next = NULL;
    return real_ops.post_send(qp, &request, &bad);
}

static int fake_post_send(struct ibv_qp *qp, struct ibv_send_wr *chain, struct ibv_send_wr **bad)
{
    for (int error; chain; chain = chain->next)
        if ((error = post_one(qp, *chain)))
            return *bad = chain, error;
    return 0;
}

static int fake_post_recv(struct ibv_qp *qp, struct ibv_recv_wr *chain, struct ibv_recv_wr **bad)
{
    for (struct ibv_recv_wr *each = chain; each; each = each->next)
        if ((unsigned)each->num_sge > family->recv_sges)
            return *bad = chain, EINVAL;
    return real_ops.post_recv(qp, chain, bad);
}

static int fake_poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *into)
{
    int count = real_ops.poll_cq(cq, room, into);
    for (int i = 0; i < count && has_habit(IMMEDIATE_MEANS_WRITE); i++)
        if (into[i].status == IBV_WC_SUCCESS && into[i].opcode == IBV_WC_RECV && into[i].wc_flags & IBV_WC_WITH_IMM)
            into[i].opcode = IBV_WC_RECV_RDMA_WITH_IMM;
    return count;
}

/* ---- Devices ---- */

static void read_settings(void)
{
    const char *name = getenv("FAKEHW") ?: "rxe";
    const struct family *row = families, *end = families + sizeof families / sizeof *families;
    while (row < end && strcmp(row->name, name))
        row++;
    if (row == end) {
        fprintf(stderr, "fakehw: there is no family %s\n", name);
        abort();
    }
    family = row;
    widest_packet = number_in("FAKEHW_PATH_MTU");
    corrupts_from = number_in("FAKEHW_CORRUPT");
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    read_settings();
    struct ibv_context *context = REAL(ibv_open_device)(device);
    if (!context || (family == families && !widest_packet && !corrupts_from))
        return context;
    real_ops = context->ops;
    context->ops.post_send = fake_post_send;
    context->ops.post_recv = fake_post_recv;
    context->ops.poll_cq = fake_poll_cq;
    if (has_habit(NO_WINDOWS))
        context->ops.alloc_mw = NULL;
    return context;
}

enum ibv_fork_status ibv_is_fork_initialized(void)
{
    return number_in("FAKEHW_OLD_KERNEL") ? IBV_FORK_DISABLED : REAL(ibv_is_fork_initialized)();
}

int ibv_fork_init(void)
{
    fakehw_counts.timely_fork_init += !fakehw_counts.alloc_pd && !fakehw_counts.create_cq;
    return REAL(ibv_fork_init)();
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device)
{
    int error = REAL(ibv_query_device)(context, device);
    if (error)
        return error;
    lower(&device->max_sge, family->send_sges);
    lower(&device->max_sge, family->recv_sges);
    lower(&device->max_sge_rd, device->max_sge);
    /* Then vipl does not know it for Soft-RoCE, and it promises no order of its data. */
    if (family != families)
        device->vendor_id = 0;
    if (has_habit(NO_SRQ))
        device->max_srq = device->max_srq_wr = device->max_srq_sge = 0;
    if (has_habit(NO_ATOMICS))
        device->atomic_cap = IBV_ATOMIC_NONE;
    if (has_habit(NO_WINDOWS)) {
        device->max_mw = 0;
        device->device_cap_flags &= ~(IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B);
    }
    if (has_habit(SHALLOW)) {
        device->max_qp_wr = SHALLOW_DEPTH;
        device->max_cqe = SHALLOW_ENTRIES;
        device->max_qp_rd_atom = device->max_qp_init_rd_atom = 1;
    }
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t number, struct _compat_ibv_port_attr *port)
{
    int error = REAL(ibv_query_port)(context, number, port);
    if (!error && has_habit(SHALLOW))
        ((struct ibv_port_attr *)port)->max_msg_sz = SHALLOW_MESSAGE;
    return error;
}

/* ---- Objects ---- */

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted)
{
    struct ibv_qp_init_attr made = *wanted;
    if (has_habit(NO_RC) && made.qp_type != IBV_QPT_UD)
        return refuse(EOPNOTSUPP);
    if (has_habit(IGNORES_INLINE))
        made.cap.max_inline_data = 0;
    if (made.cap.max_inline_data > family->inline_size || made.cap.max_send_sge > family->send_sges
        || (!made.srq && made.cap.max_recv_sge > family->recv_sges)
        || (has_habit(SHALLOW) && (made.cap.max_send_wr > SHALLOW_DEPTH || made.cap.max_recv_wr > SHALLOW_DEPTH)))
        return refuse(EINVAL);
    struct ibv_qp *qp = REAL(ibv_create_qp)(pd, &made);
    if (!qp)
        return NULL;
    fakehw_counts.create_qp++;
    lower((int *)&made.cap.max_send_sge, family->send_sges);
    lower((int *)&made.cap.max_recv_sge, family->recv_sges);
    lower((int *)&made.cap.max_inline_data, family->inline_size);
    if (has_habit(IGNORES_INLINE) && !has_habit(GRANTS_NO_INLINE))
        made.cap.max_inline_data = wanted->cap.max_inline_data;
    wanted->cap = made.cap;
    return qp;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *wanted, int fields)
{
    struct ibv_qp_attr made = *wanted;
    if (has_habit(IGNORES_QP_RIGHTS))
        made.qp_access_flags |= IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
    if (has_habit(SHALLOW) && (made.max_rd_atomic > 1 || made.max_dest_rd_atomic > 1))
        return EINVAL;
    if (fields & IBV_QP_AV) {
        fakehw_counts.service_level = made.ah_attr.sl;
        fakehw_counts.traffic_class = made.ah_attr.grh.traffic_class;
        fakehw_counts.gid_index = made.ah_attr.grh.sgid_index;
    }
    return REAL(ibv_modify_qp)(qp, &made, fields);
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *wanted)
{
    if (has_habit(NO_SRQ))
        return refuse(EOPNOTSUPP);
    return wanted->attr.max_sge > family->recv_sges ? refuse(EINVAL) : REAL(ibv_create_srq)(pd, wanted);
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    fakehw_counts.alloc_pd++;
    return REAL(ibv_alloc_pd)(context);
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *own, struct ibv_comp_channel *channel, int vector)
{
    if (has_habit(SHALLOW) && entries > SHALLOW_ENTRIES)
        return refuse(EINVAL);
    fakehw_counts.create_cq++;
    return REAL(ibv_create_cq)(context, entries, own, channel, vector);
}

/* Every way to register ends here, so that none is counted twice. A refused call counts too. */
struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length, uint64_t iova, unsigned access)
{
    fakehw_counts.reg_mr++;
    return REAL(ibv_reg_mr_iova2)(pd, address, length, iova, access);
}

struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *address, size_t length, uint64_t iova, int access)
{
    return ibv_reg_mr_iova2(pd, address, length, iova, access);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t length, int access)
{
    return ibv_reg_mr_iova2(pd, address, length, (uintptr_t)address, access);
}
