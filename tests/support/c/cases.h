/*
 * The main of a file of cases, with all the other headers here. `PROGRAM NAME` runs one case, and
 * `PROGRAM --list` names them. The runner in tests/support gives each a process and settings.
 */
#ifndef CASES_H
#define CASES_H

#include "endpoint.h"
#include "pair.h"
#include "process.h"

typedef struct Case {
    const char *name;
    void (*body)(void);
    struct Case *next;
} Case;

static Case *first_case, **last_case = &first_case;

/* Heads a case that runs on every transport. It must begin its line, for the runner to find it. */
#define CASE(name)                                                         \
    static void name(void);                                                \
    __attribute__((constructor)) static void add_##name(void)              \
    {                                                                      \
        static Case added = {#name, name, NULL};                           \
        *last_case = &added;                                               \
        last_case = &added.next;                                           \
    }                                                                      \
    static void name(void)

/* The same, for a case that is about one transport: shm, tcp or verbs. */
#define CASE_ON(transport, name) CASE(name)

int main(int argc, char **argv)
{
    const char *wanted = argc == 2 ? argv[1] : "";
    bool is_listing = strcmp(wanted, "--list") == 0;
    /* A failed check ends the process without a flush. */
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (Case *each = first_case; each; each = each->next) {
        if (is_listing) {
            puts(each->name);
        } else if (strcmp(wanted, each->name) == 0) {
            alarm(DEADLINE_S);
            each->body();
            return 0;
        }
    }
    if (!is_listing)
        FAIL("there is no case \"%s\": try --list", wanted);
    return 0;
}

#endif
