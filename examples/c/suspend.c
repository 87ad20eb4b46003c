/* A process lets go of its sockets and threads in the middle of a stream, and loses nothing. */
#include "common.h"

#include <dirent.h>

enum { NUMBERS = 1000 };

/* The peer needs no special code: it sees only a delay. */
static void client(void)
{
    VIP_VI_HANDLE vi = connect_to("suspend");
    for (long number = 1; number <= NUMBERS; number++)
        send_number(vi, number);
    printf("client: the numbers add up to %ld\n", receive_number(vi));
}

static int open_descriptors(void)
{
    int count = 0;
    DIR *folder = opendir("/proc/self/fd");
    while (folder && readdir(folder))
        count++;
    if (folder)
        closedir(folder);
    return count;
}

int main(void)
{
    int before = open_descriptors();
    long sum = 0;
    start_clients(1, client);
    open_nic();
    VIP_VI_HANDLE vi = create_vi(NULL, NULL);
    accept_on(vi, "suspend");

    for (int i = 0; i < NUMBERS; i++) {
        if (i == NUMBERS / 2) {
            /* The client will wait a minute for us to come back. */
            CHECK(VipxSuspend(TIMEOUT_MS, 60000));
            /* This is the moment for a checkpoint. */
            printf("server: suspended, the library holds %d descriptors\n", open_descriptors() - before);
            CHECK(VipxResume());
        }
        sum += receive_number(vi);
    }
    send_number(vi, sum);
    return finish();
}
