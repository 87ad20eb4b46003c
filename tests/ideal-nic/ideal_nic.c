/* A libibverbs.so.1 whose devices join the QPs of this host's processes, with no wire between them.
 * `run` builds it and lists the devices in /sys. What is left of a message's time is its user's
 * software, and that runs at full speed under a sanitizer too.
 *
 *   IDEAL_NIC_DELAY=N      a thread carries requests out and acknowledges them, a few every N microseconds
 *   IDEAL_NIC_UNORDERED=1  the devices do not promise to place data in order
 *
 * It checks keys, bounds, rights and sequence numbers, and fails a request as a device does. It retries
 * while the peer has no receive or does not answer. Like mlx5, it gives a freed key out again unchanged.
 * It aborts where vipl has done what it never may: when a queue overflows, or when mlx5's library would
 * copy a short send from its completion to an address that only the device knows. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>
#undef ibv_query_port
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

enum { QPS = 8192, CQS = 1024, MRS = 65536, CQ_DEPTH = 4096, QP_DEPTH = 128, SEGMENTS = 4, INLINE = 220, IN_COMPLETION = 64 };
enum { RETRY_MICROSECONDS = 200, GIVE_UP_SECONDS = 4 };
/* Besides the statuses of a completion, a try may end like this. */
enum { NO_RECEIVE = -1, NO_ANSWER = -2 };

/* ---- What all processes share. Each entry begins with its owner, which is 0 while it is free. ---- */

struct shared_mr {
    pid_t owner;
    unsigned pd, rights;
    uint64_t start, base, length;
};

struct shared_cq {
    pid_t owner;
    unsigned channel, depth, is_armed;
    struct ibv_cq *in_owner;
    _Atomic unsigned head, tail;
    /* Polling an entry frees the places of its send queue up to `frees`. */
    struct { struct ibv_wc wc; unsigned frees; } entries[CQ_DEPTH];
};

struct shared_qp {
    pid_t owner;
    unsigned pd, cq, peer, rights, first_sent, first_expected, head, tail;
    enum ibv_qp_state state;
    _Atomic unsigned freed;
    struct { uint64_t id; struct ibv_sge into; } receives[QP_DEPTH];
};

static struct {
    /* `run` reads this first word. */
    uint64_t receiver_not_ready;
    _Atomic pid_t holder;
    _Atomic unsigned names;
    unsigned last_qp;
    struct shared_mr mrs[MRS];
    struct shared_cq cqs[CQS];
    struct shared_qp qps[QPS];
} *fabric;

/* ---- What one process keeps ---- */

struct request {
    struct ibv_send_wr wr;
    struct ibv_sge segments[SEGMENTS];
    char bytes[INLINE];
    int status;
};

struct qp {
    struct ibv_qp public;
    struct ibv_qp_cap cap;
    struct shared_qp *shared;
    struct qp *next;
    /* In rising order. */
    unsigned acknowledged, carried_out, posted;
    time_t silent_since;
    struct request requests[];
};

struct context {
    struct ibv_context public;
    pid_t pid;
    unsigned delay, seed, has_thread, is_closing;
    int silent_pipe;
    pthread_t thread;
    struct qp *qps;
};

static struct context *context_of(struct ibv_qp *qp) { return (struct context *)qp->context; }
static unsigned number_in(const char *name) { return atoi(getenv(name) ?: "0"); }

static void require(int holds, const char *otherwise)
{
    if (__builtin_expect(!holds, 0)) {
        fprintf(stderr, "ideal NIC: %s\n", otherwise);
        abort();
    }
}

/* A raw call is no cancellation point. */
static void nap(unsigned microseconds) { syscall(SYS_nanosleep, &(struct timespec){ 0, microseconds * 1000 }, NULL); }

/* A zombie has no memory either. */
static int is_dead(pid_t pid)
{
    struct iovec local = { &(char){ 0 }, 1 }, remote = { NULL, 1 };
    return syscall(SYS_process_vm_readv, pid, &local, 1, &remote, 1, 0) < 0 && errno == ESRCH;
}

/* ThreadSanitizer does not see this lock, which would otherwise hide races between its users. */
static void lock(struct ibv_context *context)
{
    pid_t own = ((struct context *)context)->pid, holder = 0;
    for (unsigned tries = 0; !atomic_compare_exchange_strong(&fabric->holder, &holder, own); tries++) {
        if (tries > 100)
            nap(1);
        if (tries <= 200 || !is_dead(holder))
            holder = 0;
    }
}

static void unlock(void) { atomic_store_explicit(&fabric->holder, 0, memory_order_release); }

/* Takes the first free entry of a table from `start` on, or else one of a process that has died. */
static unsigned claim(struct ibv_context *context, void *table, size_t size, unsigned count, unsigned start)
{
    for (unsigned step = 0; step < 2 * count; step++) {
        unsigned index = (start + step) % count;
        pid_t *owner = (pid_t *)((char *)table + index * size);
        if (index && (!*owner || (step >= count && is_dead(*owner))))
            return *owner = ((struct context *)context)->pid, index;
    }
    require(0, "a table is full");
    return 0;
}

#define CLAIM(context, table, start) claim(context, table, sizeof *table, sizeof table / sizeof *table, start)

/* ---- Completions ---- */

static struct sockaddr_un channel_name(unsigned channel)
{
    struct sockaddr_un name = { .sun_family = AF_UNIX, .sun_path = "\0ideal-nic" };
    memcpy(name.sun_path + 12, &channel, sizeof channel);
    return name;
}

/* The event goes out through the channel of `by`, which is this process's. */
static void complete(struct qp *by, struct shared_qp *on, struct ibv_wc wc, unsigned frees)
{
    struct shared_cq *cq = &fabric->cqs[on->cq];
    unsigned tail = cq->tail;
    require(tail - cq->head < cq->depth, "a CQ has overflowed");
    wc.qp_num = on - fabric->qps;
    cq->entries[tail % CQ_DEPTH].wc = wc;
    cq->entries[tail % CQ_DEPTH].frees = frees;
    atomic_store_explicit(&cq->tail, tail + 1, memory_order_release);
    if (cq->is_armed) {
        struct sockaddr_un name = channel_name(cq->channel);
        cq->is_armed = 0;
        syscall(SYS_sendto, by->public.send_cq->channel->fd, &cq->in_owner, sizeof cq->in_owner, MSG_DONTWAIT, &name, sizeof name);
    }
}

static void break_qp(struct qp *by, struct shared_qp *qp)
{
    qp->state = IBV_QPS_ERR;
    while (qp->head != qp->tail)
        complete(by, qp, (struct ibv_wc){ .wr_id = qp->receives[qp->head++ % QP_DEPTH].id, .status = IBV_WC_WR_FLUSH_ERR }, 0);
}

static int poll_cq(struct ibv_cq *public, int most, struct ibv_wc *into)
{
    struct shared_cq *cq = &fabric->cqs[public->handle];
    unsigned head = cq->head;
    int count = 0;
    /* vipl lets one thread at a time poll a CQ. */
    for (; count < most && head != cq->tail; head++) {
        into[count] = cq->entries[head % CQ_DEPTH].wc;
        if (cq->entries[head % CQ_DEPTH].frees)
            atomic_store_explicit(&fabric->qps[into[count].qp_num].freed, cq->entries[head % CQ_DEPTH].frees, memory_order_release);
        count++;
    }
    atomic_store_explicit(&cq->head, head, memory_order_release);
    return count;
}

static int req_notify_cq(struct ibv_cq *cq, int solicited)
{
    require(!solicited, "solicited events are not imitated");
    lock(cq->context);
    fabric->cqs[cq->handle].is_armed = 1;
    unlock();
    return 0;
}

/* ---- Carrying requests out ---- */

/* The address in its owner's process of what a key names, or NULL if the key does not allow that. */
static char *locate(const struct shared_qp *qp, uint32_t key, uint64_t address, uint64_t length, unsigned rights)
{
    const struct shared_mr *mr = &fabric->mrs[key % MRS];
    uint64_t offset = address - mr->base;
    int is_allowed = key < MRS && mr->owner && mr->pd == qp->pd && (mr->rights & rights) == rights;
    return is_allowed && offset <= mr->length && length <= mr->length - offset ? (char *)mr->start + offset : NULL;
}

/* For the benchmark, within one process: the bytes that have been read from and written to a range
 * since the first call. */
static struct iovec watched;
static uint64_t bytes_moved;

uint64_t ideal_nic_bytes_moved(void *start, size_t length)
{
    watched = (struct iovec){ start, length };
    return bytes_moved;
}

static void count_moved(struct iovec range)
{
    if ((uintptr_t)range.iov_base - (uintptr_t)watched.iov_base < watched.iov_len)
        bytes_moved += range.iov_len;
}

/* Sanitizers do not see the kernel's copies, as they would not see a device's. */
static int copy(struct qp *qp, pid_t peer, struct iovec *near, int count, struct iovec far, int is_read)
{
    if (peer != context_of(&qp->public)->pid || context_of(&qp->public)->delay) {
        long copied = syscall(is_read ? SYS_process_vm_readv : SYS_process_vm_writev, peer, near, count, &far, 1, 0);
        return copied == (long)far.iov_len ? IBV_WC_SUCCESS : is_dead(peer) ? NO_ANSWER : IBV_WC_REM_OP_ERR;
    }
    count_moved(far);
    for (char *at = far.iov_base; count--; at += near++->iov_len) {
        count_moved(*near);
        memcpy(is_read ? near->iov_base : at, is_read ? at : near->iov_base, near->iov_len);
    }
    return IBV_WC_SUCCESS;
}

static int try_request(struct qp *qp, const struct ibv_send_wr *wr)
{
    struct shared_qp *own = qp->shared, *peer = &fabric->qps[own->peer % QPS];
    int is_read = wr->opcode == IBV_WR_RDMA_READ, is_send = wr->opcode == IBV_WR_SEND || wr->opcode == IBV_WR_SEND_WITH_IMM;
    struct iovec near[SEGMENTS], far = { NULL, 0 };
    require(is_read || is_send || wr->opcode == IBV_WR_RDMA_WRITE, "that opcode is not imitated");
    if (own->state == IBV_QPS_ERR)
        return IBV_WC_WR_FLUSH_ERR;
    for (int i = 0; i < wr->num_sge; i++) {
        const struct ibv_sge *segment = &wr->sg_list[i];
        char *at = wr->send_flags & IBV_SEND_INLINE
            ? (char *)segment->addr : locate(own, segment->lkey, segment->addr, segment->length, is_read ? IBV_ACCESS_LOCAL_WRITE : 0);
        if (!at)
            return IBV_WC_LOC_PROT_ERR;
        near[i] = (struct iovec){ at, segment->length };
        far.iov_len += segment->length;
    }
    if (!peer->owner || peer->peer != qp->public.qp_num || peer->first_expected != own->first_sent
        || (peer->state != IBV_QPS_RTR && peer->state != IBV_QPS_RTS))
        return NO_ANSWER;
    struct ibv_wc received = { .opcode = IBV_WC_RECV, .byte_len = far.iov_len, .imm_data = wr->imm_data };
    int status = IBV_WC_SUCCESS;
    if (is_send) {
        if (peer->head == peer->tail)
            return NO_RECEIVE;
        const struct ibv_sge *into = &peer->receives[peer->head % QP_DEPTH].into;
        if (far.iov_len > into->length)
            status = IBV_WC_REM_INV_REQ_ERR, received.status = IBV_WC_LOC_LEN_ERR;
        else if (far.iov_len && !(far.iov_base = locate(peer, into->lkey, into->addr, far.iov_len, IBV_ACCESS_LOCAL_WRITE)))
            status = IBV_WC_REM_OP_ERR, received.status = IBV_WC_LOC_PROT_ERR;
        else if (far.iov_len && far.iov_len <= IN_COMPLETION)
            require((uintptr_t)far.iov_base == into->addr, "a short send has met a receive in a registration with a base");
    } else {
        unsigned right = is_read ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
        if (!(peer->rights & right) || (far.iov_len && !(far.iov_base = locate(peer, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr, far.iov_len, right))))
            status = IBV_WC_REM_ACCESS_ERR;
    }
    if (status == IBV_WC_SUCCESS && far.iov_len && (status = copy(qp, peer->owner, near, wr->num_sge, far, is_read)))
        received.status = IBV_WC_LOC_PROT_ERR;
    if (status == NO_ANSWER)
        return status;
    if (is_send) {
        received.wr_id = peer->receives[peer->head++ % QP_DEPTH].id;
        received.wc_flags = wr->opcode == IBV_WR_SEND_WITH_IMM ? IBV_WC_WITH_IMM : 0;
        complete(qp, peer, received, 0);
    }
    if (status)
        break_qp(qp, peer);
    return status;
}

static void acknowledge(struct qp *qp, const struct ibv_send_wr *wr, int status)
{
    qp->acknowledged++;
    if (status || wr->send_flags & IBV_SEND_SIGNALED)
        complete(qp, qp->shared, (struct ibv_wc){ .wr_id = wr->wr_id, .status = status }, qp->acknowledged);
    if (status)
        break_qp(qp, qp->shared);
}

static struct request *request_at(struct qp *qp, unsigned position) { return &qp->requests[position % qp->cap.max_send_wr]; }

/* Carries out and acknowledges at most so many of the requests that wait. */
static void advance(struct qp *qp, unsigned to_carry_out, unsigned to_acknowledge)
{
    /* Nothing overtakes a request that has failed. */
    while (to_carry_out-- && qp->carried_out != qp->posted
        && (qp->carried_out == qp->acknowledged || !request_at(qp, qp->carried_out - 1)->status || qp->shared->state == IBV_QPS_ERR)) {
        struct request *request = request_at(qp, qp->carried_out);
        request->status = try_request(qp, &request->wr);
        qp->silent_since = request->status != NO_ANSWER ? 0 : qp->silent_since ?: time(NULL);
        fabric->receiver_not_ready += request->status == NO_RECEIVE;
        if (request->status == NO_ANSWER && time(NULL) - qp->silent_since >= GIVE_UP_SECONDS)
            request->status = IBV_WC_RETRY_EXC_ERR;
        if (request->status < 0)
            break;
        qp->carried_out++;
    }
    while (to_acknowledge-- && qp->acknowledged != qp->carried_out) {
        struct request *request = request_at(qp, qp->acknowledged);
        /* A QP that has been stopped hears no acknowledgement, even of what has landed. */
        acknowledge(qp, &request->wr, qp->shared->state == IBV_QPS_ERR ? IBV_WC_WR_FLUSH_ERR : request->status);
    }
}

static void *serve(void *argument)
{
    struct context *context = argument;
    for (int is_closing = 0; !is_closing; nap(context->delay ?: RETRY_MICROSECONDS)) {
        lock(&context->public);
        for (struct qp *qp = context->qps; qp; qp = qp->next)
            if (context->delay)
                advance(qp, rand_r(&context->seed) % 16, rand_r(&context->seed) % 16);
            else
                advance(qp, QP_DEPTH, QP_DEPTH);
        is_closing = context->is_closing;
        unlock();
    }
    return NULL;
}

static void start_thread(struct context *context)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    require(!pthread_create(&context->thread, NULL, serve, context), "no thread can be started");
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    context->has_thread = 1;
}

/* Keeps a request for the thread, with its data if that is inline. */
static void defer(struct qp *qp, const struct ibv_send_wr *wr)
{
    struct request *request = request_at(qp, qp->posted++);
    request->wr = *wr;
    request->wr.sg_list = request->segments;
    for (int i = 0; i < wr->num_sge; i++)
        request->segments[i] = wr->sg_list[i];
    if (wr->send_flags & IBV_SEND_INLINE && wr->num_sge)
        request->segments[0].addr = (uintptr_t)memcpy(request->bytes, (void *)wr->sg_list->addr, wr->sg_list->length);
    if (!context_of(&qp->public)->has_thread)
        start_thread(context_of(&qp->public));
}

/* One body, as a provider's is. */
__attribute__((flatten)) static int post_send(struct ibv_qp *public, struct ibv_send_wr *wr, struct ibv_send_wr **)
{
    struct qp *qp = (struct qp *)public;
    lock(public->context);
    for (int status; wr; wr = wr->next) {
        require(qp->shared->state >= IBV_QPS_RTS, "a request was posted on a QP that is not connected");
        require(qp->posted - qp->shared->freed < qp->cap.max_send_wr, "a send queue has overflowed");
        require((unsigned)wr->num_sge <= qp->cap.max_send_sge, "a request has too many segments");
        if (wr->send_flags & IBV_SEND_INLINE && wr->num_sge)
            require(wr->num_sge == 1 && wr->sg_list->length <= qp->cap.max_inline_data, "a request has too much inline data");
        if (context_of(public)->delay || qp->acknowledged != qp->posted || (status = try_request(qp, wr)) < 0) {
            defer(qp, wr);
        } else {
            qp->carried_out = ++qp->posted;
            acknowledge(qp, wr, status);
        }
    }
    unlock();
    return 0;
}

static int post_recv(struct ibv_qp *public, struct ibv_recv_wr *wr, struct ibv_recv_wr **)
{
    struct qp *qp = (struct qp *)public;
    struct shared_qp *shared = qp->shared;
    lock(public->context);
    for (; wr; wr = wr->next, shared->tail++) {
        require(shared->state != IBV_QPS_RESET, "a receive was posted on a QP that is not initialised");
        require(shared->tail - shared->head < qp->cap.max_recv_wr, "a receive queue has overflowed");
        shared->receives[shared->tail % QP_DEPTH].id = wr->wr_id;
        shared->receives[shared->tail % QP_DEPTH].into = wr->num_sge ? *wr->sg_list : (struct ibv_sge){ 0 };
    }
    if (shared->state == IBV_QPS_ERR)
        break_qp(qp, shared);
    unlock();
    return 0;
}

/* ---- Devices ---- */

static struct ibv_device devices[] = { { .name = "ideal0" }, { .name = "ideal1" } };

/* The fabric is mapped while a device is open. */
static void count_open_devices(int change)
{
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    static int count;
    pthread_mutex_lock(&mutex);
    if (!count) {
        int file = open("/dev/infiniband/fabric", O_RDWR | O_CLOEXEC);
        require(file >= 0 && !ftruncate(file, sizeof *fabric), "start the program with tests/ideal-nic/run");
        fabric = mmap(NULL, sizeof *fabric, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        require(fabric != MAP_FAILED && !close(file), "the fabric cannot be mapped");
    }
    if (!(count += change))
        munmap(fabric, sizeof *fabric);
    pthread_mutex_unlock(&mutex);
}

struct ibv_device **ibv_get_device_list(int *count)
{
    static struct ibv_device *list[] = { &devices[0], &devices[1], NULL };
    if (count)
        *count = 2;
    return list;
}

void ibv_free_device_list(struct ibv_device **) {}
const char *ibv_get_device_name(struct ibv_device *device) { return device->name; }
enum ibv_fork_status ibv_is_fork_initialized(void) { return IBV_FORK_UNNEEDED; }
int ibv_get_async_event(struct ibv_context *, struct ibv_async_event *) { return errno = EAGAIN, -1; }
void ibv_ack_async_event(struct ibv_async_event *) {}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    int events[2], node = open("/dev/infiniband/uverbs0", O_RDWR | O_CLOEXEC);
    if (node < 0 || pipe2(events, O_CLOEXEC))
        return close(node), errno = EMFILE, NULL;
    count_open_devices(1);
    struct context *context = calloc(1, sizeof *context);
    context->public = (struct ibv_context){ .device = device, .cmd_fd = node, .async_fd = events[0],
        .ops = { .post_send = post_send, .post_recv = post_recv, .poll_cq = poll_cq, .req_notify_cq = req_notify_cq } };
    context->silent_pipe = events[1];
    context->seed = context->pid = getpid();
    context->delay = number_in("IDEAL_NIC_DELAY");
    if (context->delay)
        start_thread(context);
    return &context->public;
}

int ibv_close_device(struct ibv_context *public)
{
    struct context *context = (struct context *)public;
    lock(public);
    require(!context->qps, "a device was closed before its QPs");
    context->is_closing = 1;
    unlock();
    if (context->has_thread)
        pthread_join(context->thread, NULL);
    close(public->cmd_fd), close(public->async_fd), close(context->silent_pipe);
    free(context);
    count_open_devices(-1);
    return 0;
}

int ibv_query_device(struct ibv_context *, struct ibv_device_attr *device)
{
    *device = (struct ibv_device_attr){ .max_qp_wr = QP_DEPTH, .max_sge = SEGMENTS, .max_cqe = CQ_DEPTH,
        .max_qp_rd_atom = 16, .max_qp_init_rd_atom = 16, .phys_port_cnt = 1 };
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t, struct _compat_ibv_port_attr *older)
{
    struct ibv_port_attr *port = (struct ibv_port_attr *)older;
    port->state = IBV_PORT_ACTIVE;
    port->active_mtu = IBV_MTU_4096;
    port->lid = 1 + (context->device - devices);
    port->max_msg_sz = 1 << 30;
    return 0;
}

int ibv_query_qp_data_in_order(struct ibv_qp *, enum ibv_wr_opcode, uint32_t) { return !number_in("IDEAL_NIC_UNORDERED"); }

/* ---- Objects ---- */

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    struct ibv_pd *pd = malloc(sizeof *pd);
    *pd = (struct ibv_pd){ context, ++fabric->names };
    return pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd) { return free(pd), 0; }

struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *start, size_t length, uint64_t base, int rights)
{
    size_t page = sysconf(_SC_PAGESIZE), offset = (uintptr_t)start % page;
    int populate = rights & IBV_ACCESS_LOCAL_WRITE ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
    require(length && base % page == offset, "a registration is empty, or its base lies elsewhere in a page");
    /* Pinning fails where this does. */
    if (madvise((char *)start - offset, offset + length, populate))
        return errno = EFAULT, NULL;
    struct ibv_mr *mr = malloc(sizeof *mr);
    lock(pd->context);
    unsigned key = CLAIM(pd->context, fabric->mrs, 0);
    fabric->mrs[key] = (struct shared_mr){ fabric->mrs[key].owner, pd->handle, rights, (uintptr_t)start, base, length };
    unlock();
    *mr = (struct ibv_mr){ .context = pd->context, .pd = pd, .addr = start, .length = length, .lkey = key, .rkey = key };
    return mr;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *start, size_t length, int rights)
{
    return ibv_reg_mr_iova(pd, start, length, (uintptr_t)start, rights);
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
    lock(mr->context);
    fabric->mrs[mr->lkey].owner = 0;
    unlock();
    return free(mr), 0;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    unsigned number = ++fabric->names;
    struct sockaddr_un name = channel_name(number);
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return NULL;
    require(!bind(fd, (struct sockaddr *)&name, sizeof name), "a channel's name is taken");
    struct ibv_comp_channel *channel = malloc(sizeof *channel);
    /* Only libibverbs uses the count of references, so it can hold the number. */
    *channel = (struct ibv_comp_channel){ .context = context, .fd = fd, .refcnt = number };
    return channel;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) { return close(channel->fd), free(channel), 0; }

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **name)
{
    if (read(channel->fd, cq, sizeof *cq) < 0)
        return -1;
    *name = (*cq)->cq_context;
    return 0;
}

void ibv_ack_cq_events(struct ibv_cq *, unsigned) {}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int depth, void *name, struct ibv_comp_channel *channel, int)
{
    if (depth > CQ_DEPTH)
        return errno = EINVAL, NULL;
    struct ibv_cq *cq = malloc(sizeof *cq);
    *cq = (struct ibv_cq){ .context = context, .channel = channel, .cq_context = name, .cqe = depth };
    lock(context);
    struct shared_cq *shared = &fabric->cqs[cq->handle = CLAIM(context, fabric->cqs, 0)];
    shared->channel = channel->refcnt, shared->depth = depth, shared->in_owner = cq;
    shared->is_armed = shared->head = shared->tail = 0;
    /* QPs of a dead owner of this place must not reach it. */
    for (struct shared_qp *qp = fabric->qps; qp <= fabric->qps + fabric->last_qp % QPS || (fabric->last_qp >= QPS && qp < fabric->qps + QPS); qp++)
        if (qp->cq == cq->handle)
            qp->owner = 0;
    unlock();
    return cq;
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
    lock(cq->context);
    fabric->cqs[cq->handle].owner = 0;
    unlock();
    return free(cq), 0;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted)
{
    struct context *context = (struct context *)pd->context;
    struct ibv_qp_cap cap = wanted->cap;
    if (wanted->srq || wanted->send_cq != wanted->recv_cq || cap.max_send_wr > QP_DEPTH || cap.max_recv_wr > QP_DEPTH
        || cap.max_send_sge > SEGMENTS || cap.max_recv_sge > 1 || cap.max_inline_data > INLINE)
        return errno = EINVAL, NULL;
    struct qp *qp = calloc(1, sizeof *qp + cap.max_send_wr * sizeof *qp->requests);
    lock(pd->context);
    unsigned number = CLAIM(pd->context, fabric->qps, ++fabric->last_qp);
    qp->public = (struct ibv_qp){ .context = pd->context, .pd = pd, .send_cq = wanted->send_cq, .recv_cq = wanted->recv_cq, .qp_num = number };
    qp->cap = cap;
    qp->shared = &fabric->qps[number];
    qp->shared->pd = pd->handle, qp->shared->cq = wanted->send_cq->handle, qp->shared->state = IBV_QPS_RESET;
    qp->shared->peer = qp->shared->rights = qp->shared->head = qp->shared->tail = qp->shared->freed = 0;
    qp->next = context->qps, context->qps = qp;
    unlock();
    return &qp->public;
}

int ibv_modify_qp(struct ibv_qp *public, struct ibv_qp_attr *wanted, int fields)
{
    struct qp *qp = (struct qp *)public;
    lock(public->context);
    if (fields & IBV_QP_ACCESS_FLAGS)
        qp->shared->rights = wanted->qp_access_flags;
    if (fields & IBV_QP_DEST_QPN)
        qp->shared->peer = wanted->dest_qp_num, qp->shared->first_expected = wanted->rq_psn;
    if (fields & IBV_QP_SQ_PSN)
        qp->shared->first_sent = wanted->sq_psn;
    if (fields & IBV_QP_STATE && wanted->qp_state == IBV_QPS_ERR) {
        break_qp(qp, qp->shared);
        advance(qp, QP_DEPTH, QP_DEPTH);
    } else if (fields & IBV_QP_STATE) {
        require(wanted->qp_state == qp->shared->state + 1, "a QP has skipped a state");
        qp->shared->state = wanted->qp_state;
    }
    unlock();
    return 0;
}

int ibv_destroy_qp(struct ibv_qp *public)
{
    struct qp *qp = (struct qp *)public, **link = &context_of(public)->qps;
    lock(public->context);
    while (*link != qp)
        link = &(*link)->next;
    *link = qp->next;
    qp->shared->owner = 0;
    unlock();
    return free(qp), 0;
}
