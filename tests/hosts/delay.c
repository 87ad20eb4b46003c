/*
 * A slow cable: delay MILLISECONDS NAME NAME. It makes two TUN interfaces, and what one sends the
 * other receives that much later. Not every kernel has netem.
 */
#include "node.h"

#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <poll.h>
#include <sys/ioctl.h>

enum { SLOTS = 8192 };

static struct packet {
    long due;
    int to, len;
    char bytes[1500];
} queue[SLOTS];

static int open_tun(const char *name)
{
    struct ifreq request = {.ifr_flags = IFF_TUN | IFF_NO_PI};
    int fd = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    snprintf(request.ifr_name, sizeof request.ifr_name, "%s", name);
    REQUIRE(fd >= 0 && !ioctl(fd, TUNSETIFF, &request), "no TUN interface: %m");
    return fd;
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 4, "usage: delay MILLISECONDS NAME NAME");
    struct pollfd ends[2] = {{open_tun(argv[2]), POLLIN, 0}, {open_tun(argv[3]), POLLIN, 0}};
    for (long head = 0, tail = 0;;) {
        poll(ends, 2, head == tail ? -1 : 1);
        for (int from = 0; from < 2; from++)
            for (struct packet *next; tail - head < SLOTS; tail++) {
                next = &queue[tail % SLOTS];
                if ((next->len = read(ends[from].fd, next->bytes, sizeof next->bytes)) <= 0)
                    break;
                next->due = now_ms() + atol(argv[1]);
                next->to = ends[!from].fd;
            }
        for (struct packet *next; head < tail && (next = &queue[head % SLOTS])->due <= now_ms(); head++)
            REQUIRE(write(next->to, next->bytes, next->len) >= 0 || errno == EIO, "write: %m");
    }
}
