/* What the log says of a mistake that no return code can show. */
#include "../support/c/cases.h"

/* Posts a send, and gives what that has logged. */
static const char *log_of_post(Endpoint *e, void *descriptor, VIP_MEM_HANDLE memory)
{
    static char text[4096];
    VIP_VI_HANDLE vi = create_vi(e);
    int original = dup(STDERR_FILENO), log = open("log", O_WRONLY | O_CREAT | O_TRUNC, 0600);
    dup2(log, STDERR_FILENO);
    VIP_RETURN result = VipPostSend(vi, descriptor, memory);
    dup2(original, STDERR_FILENO);
    close(original);
    close(log);
    CHECK_OK(result);
    read_text("log", text, sizeof text);
    return text;
}

static void check_cause(Endpoint *e, void *descriptor, VIP_MEM_HANDLE memory, const char *cause)
{
    char expected[256];
    snprintf(expected, sizeof expected, "the descriptor at %p cannot be posted: %s\n", descriptor, cause);
    const char *log = log_of_post(e, descriptor, memory);
    CHECK_CONTAINS(log, expected);
    CHECK(strchr(log, '\n')[1] == 0);
}

CASE_ON(shm, a_misplaced_descriptor_is_logged_with_its_address_and_one_cause)
{
    unsetenv("VIPL_LOG");
    Endpoint e = open_endpoint(), other_nic = open_endpoint(), other_tag = e;
    CHECK_OK(VipCreatePtag(e.nic, &other_tag.tag));
    char *page = map_pages(4096);
    VIP_MEM_HANDLE gone = register_range(&e, page, 4096, 0);
    CHECK_OK(VipDeregisterMem(e.nic, page, gone));

    check_cause(&e, e.arena + 8, e.memory, "it is not aligned to 64 bytes");
    check_cause(&e, page, gone, "its memory handle names no registered region");
    check_cause(&e, page, e.memory, "it lies outside the region that its memory handle names");
    check_cause(&e, other_nic.arena, other_nic.memory, "its region belongs to another NIC handle");
    check_cause(&e, page, register_range(&other_tag, page, 4096, 0), "its region has another protection tag");
    ((VIP_DESCRIPTOR *)page)->CS.SegCount = 3;
    check_cause(&e, page, register_range(&e, page, 64, 0), "its segments run past the end of its region");
    CHECK_EQ(strlen(log_of_post(&e, e.arena + 16, e.memory)), 0);
}
