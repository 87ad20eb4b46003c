/* work.c's calls, over vipl. */
static VIP_VI_HANDLE vi;
static VIP_MEM_HANDLE pool_handle;
static VIP_DESCRIPTOR *descriptors[2][SLOTS];

static void start_pair(void)
{
    split(1);
    own = open_endpoint();
    memory data = (is_allocated ? allocated : registered)(2 * depth * stride);
    pool = data.at, pool_handle = data.handle;
    for (int i = 0; i < 2 * SLOTS; i++)
        descriptors[i / SLOTS][i % SLOTS] = describe(NULL, data, size);
    level |= VIP_SERVICE_DFC;
    vi = connect_across(create_large_vi(NULL));
}

static void post(int queue, long n)
{
    VIP_DESCRIPTOR *d = descriptors[queue][n % depth];
    d->CS = (VIP_CONTROL_SEGMENT){ .SegCount = 1, .Length = size };
    d->DS[0].Local = (VIP_DATA_SEGMENT){ { .Address = buffer(queue, n) }, pool_handle, size };
    (queue == SEND ? post_send : post_recv)(vi, d);
}

static void complete(int queue, long n)
{
    CHECK(spin_on(queue == SEND ? VipSendDone : VipRecvDone, vi) == descriptors[queue][n % depth]);
}

static void end_pair(void)
{
    finish();
}
