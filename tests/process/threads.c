/* The library's threads have the stack, cores and priority that the program's work needs. */
#include "../support/c/cases.h"

enum { MIB = 1 << 20 };

/* The C library takes this out of every thread's stack. It is more than Rust's usual stack. */
static _Thread_local volatile char ballast[3 * MIB];

/* How much stack lies below the caller. */
static size_t room(void)
{
    pthread_attr_t attributes;
    void *bottom;
    size_t size;
    ballast[0] = 1;
    CHECK_EQ(pthread_getattr_np(pthread_self(), &attributes), 0);
    CHECK_EQ(pthread_attr_getstack(&attributes, &bottom, &size), 0);
    pthread_attr_destroy(&attributes);
    return (char *)__builtin_frame_address(0) - (char *)bottom;
}

static atomic_size_t rooms[3];

static void *measure_own(void *unused)
{
    rooms[0] = room();
    return unused;
}

static void measure_notify(void *context, VIP_NIC_HANDLE nic, VIP_VI_HANDLE vi, VIP_DESCRIPTOR *d)
{
    (void)context, (void)nic, (void)vi, (void)d;
    rooms[1] = room();
}

static void measure_error(void *context, VIP_ERROR_DESCRIPTOR *error)
{
    (void)context, (void)error;
    rooms[2] = room();
}

CASE_ON(shm, handlers_have_the_stack_of_the_programs_threads)
{
    pthread_attr_t usual;
    pthread_t own;
    CHECK_EQ(pthread_attr_init(&usual), 0);
    CHECK_EQ(pthread_attr_setstacksize(&usual, 24 * MIB), 0);
    CHECK_EQ(pthread_setattr_default_np(&usual), 0);
    Endpoint e = open_endpoint();
    VIP_VI_HANDLE from = create_vi(&e), to = create_vi(&e);
    connect_here(e.nic, from, to);
    post_receive(&e, to, 8);
    CHECK_OK(VipRecvNotify(to, NULL, measure_notify));
    CHECK_OK(VipErrorCallback(e.nic, NULL, measure_error));
    CHECK_OK(VipDisconnect(from));
    /* It comes last, or the C library could hand its stack on to a handler. */
    CHECK_EQ(pthread_create(&own, NULL, measure_own, NULL), 0);
    AWAIT(rooms[0] && rooms[1] && rooms[2]);
    CHECK(rooms[0] > 20 * MIB && rooms[1] >= rooms[0] && rooms[2] >= rooms[0]);
}

/* Cores and priority */

static cpu_set_t all_cores;

static void bind_to_one_core(void)
{
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    CHECK_EQ(sched_setaffinity(0, sizeof one, &one), 0);
}

/* Starts the progress thread and that of the error handler, and checks both. */
static void check_new_threads(int cores, int policy, int priority_of_progress)
{
    char path[300], name[32];
    int seen = 0;
    Endpoint e = open_endpoint();
    CHECK_OK(VipErrorCallback(e.nic, NULL, record_error));
    DIR *threads = opendir("/proc/self/task");
    for (struct dirent *entry; (entry = readdir(threads));) {
        struct sched_param param;
        cpu_set_t set;
        pid_t thread = atoi(entry->d_name);
        snprintf(path, sizeof path, "/proc/self/task/%s/comm", entry->d_name);
        if (thread == 0 || thread == getpid() || thread == gettid())
            continue;
        /* It names itself once it runs, which a real-time caller allows only by sleeping. */
        AWAIT((usleep(100), read_text(path, name, sizeof name) && strncmp(name, "vipl-", 5) == 0));
        CHECK_EQ(sched_getaffinity(thread, sizeof set, &set), 0);
        CHECK_EQ(sched_getparam(thread, &param), 0);
        CHECK_EQ(CPU_COUNT(&set), cores);
        int priority = strcmp(name, "vipl-progress\n") == 0 ? priority_of_progress : 0;
        CHECK_EQ(param.sched_priority, priority);
        CHECK_EQ(sched_getscheduler(thread), priority ? SCHED_FIFO : policy);
        seen++;
    }
    CHECK_EQ(seen, 2);
}

static void *open_on_one_core(void *unused)
{
    bind_to_one_core();
    CHECK_EQ(sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){0}), 0);
    check_new_threads(CPU_COUNT(&all_cores), SCHED_OTHER, 0);
    return unused;
}

CASE_ON(shm, threads_do_not_take_after_the_one_that_opens)
{
    pthread_t thread;
    CHECK_EQ(sched_getaffinity(0, sizeof all_cores, &all_cores), 0);
    CHECK_EQ(pthread_create(&thread, NULL, open_on_one_core, NULL), 0);
    CHECK_EQ(pthread_join(thread, NULL), 0);
}

CASE_ON(shm, threads_stay_on_the_cores_of_a_process_that_binds_itself)
{
    bind_to_one_core();
    check_new_threads(1, SCHED_OTHER, 0);
}

static void become_real_time(void)
{
    if (sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){10}) != 0)
        SKIP("this user may not use SCHED_FIFO");
}

CASE_ON(shm, threads_leave_the_core_of_a_real_time_loop)
{
    CHECK_EQ(sched_getaffinity(0, sizeof all_cores, &all_cores), 0);
    bind_to_one_core();
    /* With no other core, progress must outrank the loop. */
    become_real_time();
    check_new_threads(CPU_COUNT(&all_cores), SCHED_OTHER, CPU_COUNT(&all_cores) == 1 ? 11 : 0);
}

/* The case runs again in a process that has had only one core from its start, as under taskset. */
CASE_ON(shm, progress_outranks_a_real_time_loop_on_the_only_core)
{
    CHECK_EQ(sched_getaffinity(0, sizeof all_cores, &all_cores), 0);
    if (CPU_COUNT(&all_cores) > 1) {
        bind_to_one_core();
        CHECK_EQ(execl("/proc/self/exe", "threads", __func__, NULL), 0);
    }
    become_real_time();
    check_new_threads(1, SCHED_OTHER, 11);
}
