/* What old programs assume of the header and of the library's file. */
#define VIPL095
#include "../support/c/cases.h"

#include <dlfcn.h>

#define SAME_TYPE(a, b) __builtin_types_compatible_p(a, b)

/* ARMCI and MP_Lite write CS and DS. MPICH.NT and SQL Server write Control and Data. */
CASE(both_spellings_name_the_same_bytes)
{
    VIP_DESCRIPTOR d;
    memset(&d, 0, sizeof d);
    d.Control.SegCount = 2;
    d.Data[1].Length = 77;
    CHECK_EQ(d.CS.SegCount, 2);
    CHECK_EQ(d.DS[1].Local.Length, 77);
    CHECK(&d.DS[0].Remote.Handle == &d.Data[0].Handle);
}

/* In the headers of the period, a descriptor is a control segment and an array of segments. */
CASE(a_descriptor_is_initialised_by_position)
{
    static const VIP_DESCRIPTOR pattern = {
        {{5}, 6, 1, VIP_CONTROL_IMMEDIATE, 0, 7, 100, 0},
        {{{{0x1000}, 8, 100}}},
    };
    VIP_DESCRIPTOR d = pattern;
    CHECK(d.CS.Next.AddressBits == 5 && d.CS.NextHandle == 6 && d.CS.SegCount == 1);
    CHECK(d.CS.Control == VIP_CONTROL_IMMEDIATE && d.CS.ImmediateData == 7 && d.CS.Length == 100);
    CHECK(d.DS[0].Local.Data.AddressBits == 0x1000 && d.DS[0].Local.Handle == 8);
    CHECK(d.Data[0].Length == 100 && d.Data[1].Length == 0);
}

static void send_seven(void)
{
    Endpoint e = open_endpoint();
    VIP_VI_HANDLE vi = create_vi(&e);
    connect_to(&e, vi, "server");
    send_number(&e, vi, 7);
    CHECK_OK(VipCloseNic(e.nic));
}

/* ARMCI and MP_Lite reserve 64 bytes for a descriptor, and keep their own data right after it. */
CASE(bytes_after_the_last_segment_are_the_programs)
{
    Peer peer = start_peer(send_seven);
    Endpoint e = open_endpoint();
    VIP_VI_HANDLE vi = create_vi(&e);
    VIP_DESCRIPTOR *d = message(&e, take(&e, 4), 4);
    CHECK_EQ(sizeof *d, 64);
    take(&e, 64);
    fill((char *)d + 48, 80, 0);
    CHECK_OK(VipPostRecv(vi, d, e.memory));
    accept_on(&e, vi, "server");
    CHECK_EQ(received_number(vi), 7);
    CHECK(is_filled((char *)d + 48, 80, 0));
    JOIN(peer);
}

enum { SEGMENTS = 252 };

/* Neighbouring segments lie in reverse order, so that no two can be merged. */
static VIP_DESCRIPTOR *scattered(Endpoint *e, char *buffer, int piece)
{
    VIP_DESCRIPTOR *d = take(e, 32 + 16 * SEGMENTS);
    d->CS.SegCount = SEGMENTS;
    d->CS.Length = SEGMENTS * piece;
    for (int i = 0; i < SEGMENTS; i++) {
        d->DS[i].Local.Data.Address = buffer + (SEGMENTS - 1 - i) * piece;
        d->DS[i].Local.Handle = e->memory;
        d->DS[i].Local.Length = piece;
    }
    return d;
}

static void send_scattered(void)
{
    Endpoint e = open_endpoint();
    VIP_VI_HANDLE vi = create_vi(&e);
    char *buffer = take(&e, SEGMENTS * 33);
    fill(buffer, SEGMENTS * 33, 3);
    connect_to(&e, vi, "server");
    transmit(&e, vi, scattered(&e, buffer, 33));
    CHECK_OK(VipCloseNic(e.nic));
}

/* Madeleine indexes the segments far past the two that a descriptor declares. */
CASE(a_descriptor_has_252_segments)
{
    Peer peer = start_peer(send_scattered);
    Endpoint e = open_endpoint();
    VIP_VI_HANDLE vi = create_vi(&e);
    char *buffer = take(&e, SEGMENTS * 33);
    CHECK_OK(VipPostRecv(vi, scattered(&e, buffer, 33), e.memory));
    accept_on(&e, vi, "server");
    CHECK_EQ(received(vi)->CS.Length, SEGMENTS * 33);
    CHECK(is_filled(buffer, SEGMENTS * 33, 3));
    JOIN(peer);
}

/* An optimiser ends these loops at the array's declared size, unless the header gives it none. */
static volatile int hidden_count;

CASE(loop_over_a_descriptor_inside_a_structure)
{
    static struct {
        VIP_DESCRIPTOR d;
        VIP_DESCRIPTOR_SEGMENT more[126];
    } big;
    int count = hidden_count + 128;
    for (int i = 0; i < count; i++)
        big.d.DS[i].Local.Length = i + 1;
    __asm__ volatile("" : : "r"(&big) : "memory");
    CHECK_EQ(big.more[125].Local.Length, 128);
}

CASE(loop_over_an_address_inside_a_structure)
{
    static struct {
        VIP_NET_ADDRESS net;
        VIP_UINT8 more[34];
    } big;
    int count = hidden_count + 6;
    for (int i = 0; i < count; i++)
        big.net.HostAddress[i] = i + 1;
    __asm__ volatile("" : : "r"(&big) : "memory");
    CHECK_EQ(big.more[3], 6);
}

CASE(string_copy_into_an_address_inside_a_structure)
{
    static struct {
        VIP_NET_ADDRESS net;
        char more[34];
    } big;
    static const char *volatile name = "discriminator";
    /* This is what strcpy becomes under _FORTIFY_SOURCE=2. */
    char *place = (char *)big.net.HostAddress + 6;
    __builtin___strcpy_chk(place, name, __builtin_object_size(place, 1));
    CHECK_EQ(strcmp((char *)&big + 10, name), 0);
}

/* ARMCI, MPICH.NT and SQL Server index tables with these codes. */
CASE(codes_keep_their_order)
{
    const VIP_RETURN returns[] = {
        VIP_SUCCESS, VIP_NOT_DONE, VIP_INVALID_PARAMETER, VIP_ERROR_RESOURCE, VIP_TIMEOUT,
        VIP_REJECT, VIP_INVALID_RELIABILITY_LEVEL, VIP_INVALID_MTU, VIP_INVALID_QOS,
        VIP_INVALID_PTAG, VIP_INVALID_RDMAREAD, VIP_DESCRIPTOR_ERROR, VIP_INVALID_STATE,
        VIP_ERROR_NAMESERVICE, VIP_NO_MATCH, VIP_NOT_REACHABLE, VIP_ERROR_NOT_SUPPORTED, VIP_ERROR};
    const VIP_ERROR_CODE errors[] = {
        VIP_ERROR_POST_DESC, VIP_ERROR_CONN_LOST, VIP_ERROR_RECVQ_EMPTY, VIP_ERROR_VI_OVERRUN,
        VIP_ERROR_RDMAW_PROT, VIP_ERROR_RDMAW_DATA, VIP_ERROR_RDMAW_ABORT, VIP_ERROR_RDMAR_PROT,
        VIP_ERROR_COMP_PROT, VIP_ERROR_RDMA_TRANSPORT, VIP_ERROR_CATASTROPHIC};
    for (int i = 0; i < COUNT(returns); i++)
        CHECK_EQ(returns[i], i);
    for (int i = 0; i < COUNT(errors); i++)
        CHECK_EQ(errors[i], i);
}

/*
 * Programs send memory handles as 32 bits, print VIP_ULONG as a long, and initialise by position.
 */
CASE(classic_types_and_attributes_by_position)
{
    Endpoint e = open_endpoint();
    VIP_VI_ATTRIBUTES given = {VIP_SERVICE_RELIABLE_DELIVERY, 32768, 0, e.tag, 1, 0}, found;
    VIP_VI_HANDLE vi = NULL;
    VIP_VI_STATE state;
    VIP_BOOLEAN empty;
    CHECK(SAME_TYPE(VIP_MEM_HANDLE, uint32_t) && SAME_TYPE(VIP_ULONG, unsigned long));
    CHECK_OK(VipCreateVi(e.nic, &given, NULL, NULL, &vi));
    CHECK(vi != NULL && e.nic != NULL && e.tag != NULL);
    CHECK_OK(VipQueryVi(vi, &state, &found, &empty, &empty));
    CHECK(found.MaxTransferSize == 32768 && found.Ptag == e.tag);
    CHECK(found.EnableRdmaWrite && !found.EnableRdmaRead);
}

static void check_waits_without_limit(VIP_ULONG timeout)
{
    Peer peer = start_peer(send_seven);
    Endpoint e = open_endpoint();
    VIP_VI_HANDLE vi = create_vi(&e);
    Address local = named(e.nic, "server"), remote;
    VIP_VI_ATTRIBUTES attributes;
    VIP_CONN_HANDLE conn;
    VIP_DESCRIPTOR *d;
    post_receive(&e, vi, sizeof(int));
    CHECK_OK(VipConnectWait(e.nic, &local.net, timeout, &remote.net, &attributes, &conn));
    CHECK_OK(VipConnectAccept(conn, vi));
    CHECK_OK(VipRecvWait(vi, timeout, &d));
    JOIN(peer);
}

/* Iometer has a header of its own, in which VIP_INFINITE has 32 bits. */
CASE(infinite_in_32_bits)
{
    check_waits_without_limit(0xFFFFFFFF);
}

/* SQL Server keeps its time-outs in an int. */
CASE(infinite_through_a_signed_int)
{
    check_waits_without_limit((int)VIP_INFINITE);
}

static void old_handler(IN VIP_PVOID context, OUT struct _VIP_ERROR_DESCRIPTOR *error)
{
    record_error(context, error);
}

/* MPICH.NT names the structures by their tags, and SQL Server uses VIP_ERROR_HANDLER. */
CASE(struct_tags_and_macros_exist)
{
    VIP_ERROR_HANDLER handler = old_handler;
    CHECK_OK(VipErrorCallback(open_endpoint().nic, NULL, handler));
    CHECK(SAME_TYPE(struct _VIP_DESCRIPTOR, VIP_DESCRIPTOR));
    CHECK(SAME_TYPE(struct _VIP_NET_ADDRESS, VIP_NET_ADDRESS));
    CHECK_EQ(VIP_DESCRIPTOR_ALIGNMENT, 64);
    CHECK_EQ(VIP_STATUS_ERROR_MASK & (VIP_STATUS_DONE | VIP_STATUS_OP_MASK), 0);
}

/* Programs link -lvipl or -lgnivipl, or load vipl.so. SQL Server fails if one name is missing. */
CASE(every_entry_point_under_every_file_name)
{
    const char *files[] = {"libvipl.so", "libgnivipl.so", "vipl.so"};
    const char *calls[] = {
        "OpenNic", "CloseNic", "QueryNic", "QuerySystemManagementInfo", "ErrorCallback",
        "CreatePtag", "DestroyPtag", "RegisterMem", "DeregisterMem", "QueryMem", "SetMemAttributes",
        "CreateVi", "DestroyVi", "QueryVi", "SetViAttributes", "SetUserData", "GetUserData",
        "ConnectWait", "ConnectAccept", "ConnectReject", "ConnectRequest", "ConnectPeerRequest",
        "ConnectPeerDone", "ConnectPeerWait", "Disconnect", "PostSend", "PostRecv", "SendDone",
        "RecvDone", "SendWait", "RecvWait", "SendNotify", "RecvNotify", "CreateCQ", "DestroyCQ",
        "ResizeCQ", "CQDone", "CQWait", "CQNotify", "NSInit", "NSGetHostByName", "NSGetHostByAddr",
        "NSShutdown"};
    char name[4096];
    for (int file = 0; file < COUNT(files); file++) {
        snprintf(name, sizeof name, "%s/lib/%s", getenv("TEST_VIPL_PREFIX"), files[file]);
        void *library = dlopen(name, RTLD_NOW);
        if (!library)
            FAIL("%s", dlerror());
        for (int call = 0; call < COUNT(calls); call++) {
            sprintf(name, "Vip%s", calls[call]);
            if (!dlsym(library, name))
                FAIL("%s lacks %s", files[file], name);
        }
        CHECK_EQ(dlclose(library), 0);
    }
}

/* A copy, because this program's own link to the library would keep the original loaded. */
/* Iometer unloads the library whenever one of its wrapper objects dies. */
CASE(unloading_with_threads_alive)
{
    VIP_NIC_HANDLE nic;
    CHECK_EQ(system("cp \"$TEST_VIPL_PREFIX/lib/libvipl.so\" copy.so"), 0);
    void *library = dlopen("./copy.so", RTLD_NOW | RTLD_DEEPBIND);
    CHECK(library);
    __typeof__(VipOpenNic) *open_nic = dlsym(library, "VipOpenNic");
    CHECK(open_nic != VipOpenNic);
    CHECK_OK(open_nic("nic0", &nic));
    CHECK(thread_count() > 1);
    CHECK_EQ(dlclose(library), 0);
    /* The code that those threads run is still there. */
    CHECK(dlopen("./copy.so", RTLD_NOW | RTLD_NOLOAD));
}

/* MPICH.NT calls Giganet's VipSetUserData without checking that it exists. */
CASE(user_data_stays_with_its_vi)
{
    Endpoint e = open_endpoint();
    VIP_VI_HANDLE first = create_vi(&e), second = create_vi(&e);
    VipSetUserData(first, &e);
    CHECK(VipGetUserData(first) == &e);
    CHECK(VipGetUserData(second) == NULL);
}

/* MP_Lite defines such names itself. These would capture the library's calls in any case here. */
#define CAPTURE(name) \
    void name(void) { FAIL("the library called " #name); }
CAPTURE(sem_open)
CAPTURE(sem_close)
CAPTURE(sem_init)
CAPTURE(sem_wait)
CAPTURE(sem_post)
