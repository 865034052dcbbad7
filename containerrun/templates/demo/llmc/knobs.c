#include "knobs.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "util.h"

void knobs_pace(double start_ms) {
    const char *least = getenv("DEMO_STEP_MS");
    if (least) sleep_ms(start_ms + atof(least) - now_ms());
}

static bool may_fire(void) {
    const char *path = getenv("DEMO_FAULT_ONCE");
    if (!path || !*path) return true;
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL, 0666);
    if (fd >= 0) close(fd);
    return fd >= 0;
}

bool knobs_fault(int rank, int step) {
    const char *fault = getenv("DEMO_FAULT");
    if (!fault || !*fault) return false;
    int at_rank, at_step;
    char what[16] = "";
    sscanf(fault, "%d:%d:%15s", &at_rank, &at_step, what);
    bool segv = !strcmp(what, "segv"), exit7 = !strcmp(what, "exit7"), hang = !strcmp(what, "hang");
    if (!segv && !exit7 && !hang && strcmp(what, "nan") != 0)
        die("DEMO_FAULT is '%s', not RANK:STEP:WHAT with segv, exit7, hang or nan for WHAT", fault);
    if (rank != at_rank || step != at_step || !may_fire()) return false;

    printf("rank %d: DEMO_FAULT %s at step %d\n", rank, what, step);
    if (segv) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});  // leave no core file in the workspace
        raise(SIGSEGV);
    }
    if (exit7) exit(7);
    while (hang) pause();
    return true;
}
