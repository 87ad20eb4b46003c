/* work.c's calls, over UCX's tagged messages with its default settings. */
#include <ucp/api/ucp.h>

static ucp_worker_h worker;
static ucp_ep_h endpoint;
static void *requests[2][SLOTS];
static int control[2];

static void start_pair(void)
{
    static char theirs[65536];
    ucp_context_h context;
    ucp_address_t *ours;
    size_t length;
    CHECK(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, control));
    split(1);
    pool = populated(2 * depth * stride);
    CHECK(!ucp_init(&(ucp_params_t){ .field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG }, NULL, &context));
    CHECK(!ucp_worker_create(context, &(ucp_worker_params_t){ 0 }, &worker));
    CHECK(!ucp_worker_get_address(worker, &ours, &length));
    CHECK(write(control[!second], ours, length) > 0 && read(control[!second], theirs, sizeof theirs) > 0);
    ucp_ep_params_t to = { .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (void *)theirs };
    CHECK(!ucp_ep_create(worker, &to, &endpoint));
}

static void post(int queue, long n)
{
    static const ucp_request_param_t plain;
    void *request = queue == SEND ? ucp_tag_send_nbx(endpoint, buffer(queue, n), size, 1, &plain)
                                  : ucp_tag_recv_nbx(worker, buffer(queue, n), size, 1, -1, &plain);
    CHECK(!UCS_PTR_IS_ERR(request));
    requests[queue][n % depth] = request;
}

static void complete(int queue, long n)
{
    void *request = requests[queue][n % depth];
    if (!request)
        return;
    while (ucp_request_check_status(request) == UCS_INPROGRESS)
        ucp_worker_progress(worker);
    ucp_request_free(request);
}

/* Acknowledgements leave only inside a call. */
static void end_pair(void)
{
    char byte = 0;
    CHECK(write(control[!second], &byte, 1) == 1);
    while (recv(control[!second], &byte, 1, MSG_DONTWAIT) != 1)
        ucp_worker_progress(worker);
    finish();
}
