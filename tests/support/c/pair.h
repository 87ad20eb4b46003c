/* Two processes with one VI each, for the cases that start from a connection. */
#ifndef PAIR_H
#define PAIR_H

#include "endpoint.h"

typedef struct {
    Endpoint e;
    VIP_VI_HANDLE vi;
    Peer peer;
    int is_server;
} Side;

static void (*client_body)(Side *);
static int pair_level = VIP_SERVICE_RELIABLE_DELIVERY;

static inline Side open_side(Peer peer, int is_server)
{
    Side side = {.e = open_endpoint(), .peer = peer, .is_server = is_server};
    side.vi = create_vi_on(&side.e, pair_level, NULL, NULL);
    return side;
}

static inline void run_client(void)
{
    Side side = open_side(parent, 0);
    client_body(&side);
    /* Stays until the server is done, so that no case depends on how exits are handled. */
    hear(parent);
}

/* Returns the server's side. Both VIs are still Idle, so that receives can be posted. */
static inline Side start_pair(void (*client)(Side *))
{
    client_body = client;
    return open_side(start_peer(run_client), 1);
}

static inline void link_up(Side *side)
{
    (side->is_server ? accept_on : connect_to)(&side->e, side->vi, "server");
}

static inline void finish_pair(Side *server)
{
    tell(server->peer, 0);
    JOIN(server->peer);
}

#endif
