/* What the programs here add to the shared headers: one endpoint, and addresses by host name. */
#ifndef NODE_H
#define NODE_H

#include "../support/c/process.h"

/* Longer than PATIENCE_MS, as peers here are stopped on purpose. */
enum { LONG_WAIT_MS = 60000 };

#define REQUIRE(condition, ...)                                            \
    do {                                                                   \
        if (!(condition))                                                  \
            FAIL(__VA_ARGS__);                                             \
    } while (0)

static Endpoint node __attribute__((unused));

static inline void open_node(void)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    node = open_endpoint();
    CHECK_OK(VipNSInit(node.nic, NULL));
    CHECK_OK(VipErrorCallback(node.nic, NULL, record_error));
}

static inline Address named_at(char *host, const char *name)
{
    Address address = named(node.nic, "");
    CHECK_OK(VipNSGetHostByName(node.nic, host, &address.net, 0));
    set_discriminator(&address, name, strlen(name));
    return address;
}

static inline void await_file(const char *name)
{
    for (long limit = now_ms() + LONG_WAIT_MS; access(name, F_OK); usleep(5000))
        REQUIRE(now_ms() < limit, "the file %s did not appear", name);
}

/* AWAIT may name a file to wait for, so that several processes start together. */
static inline void get_ready(void)
{
    puts("ready");
    if (getenv("AWAIT"))
        await_file(getenv("AWAIT"));
}

static inline void require_success(const VIP_DESCRIPTOR *descriptor)
{
    CHECK_EQ(descriptor->CS.Status & VIP_STATUS_ERROR_MASK, 0);
}

static inline void require_transport(VIP_VI_HANDLE vi, const char *wanted)
{
    const VIP_CHAR *name;
    CHECK_OK(VipxQueryTransport(vi, &name));
    CHECK_CONTAINS(name, wanted);
}

#endif
