/* work.c's calls, over a TCP socket on which both ends spin. Large exchanges would deadlock. */
static int stream;

static void start_pair(void)
{
    int ends[2];
    tcp_pair(ends);
    split(1);
    stream = ends[!second];
    pool = populated(2 * depth * stride);
}

static void transfer(int queue, long n)
{
    char *at = (char *)buffer(queue, n);
    for (size_t left = size; left;) {
        ssize_t moved = queue == SEND ? send(stream, at, left, MSG_DONTWAIT) : recv(stream, at, left, MSG_DONTWAIT);
        if (moved < 0 && errno == EAGAIN)
            continue;
        CHECK(moved > 0);
        at += moved, left -= moved;
    }
}

static void post(int queue, long n)
{
    if (queue == SEND)
        transfer(SEND, n);
}

static void complete(int queue, long n)
{
    if (queue == RECV)
        transfer(RECV, n);
}

static void end_pair(void)
{
    finish();
}
