// The rank that every contender starts. It appends "WHAT NANOSECONDS" to $BENCH_DIR/stamps when something happens,
// and rank 0 takes orders from the FIFO $BENCH_DIR/orders: "crash", or "print LINES PAUSE_MS".
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static int stamps;

static void stamp(const char *what) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    dprintf(stamps, "%s %lld\n", what, now.tv_sec * 1000000000LL + now.tv_nsec);
}

static void on_terminate(int number) {
    stamp("dead");
    _exit(128 + number);
}

// As llm.c prints them, and as there, never flushed.
static void print_steps(int lines, int pause_ms) {
    static int step;
    while (lines-- > 0) {
        printf("step %4d/9999999 | loss 3.141592 (+0.10z)| norm 0.2749 (+0.10z)| lr 3.00e-04 | 100.00 ms | "
               "45.0%% bf16 MFU | 44478 tok/s\n", ++step);
        usleep(1000 * pause_ms);
    }
}

int main(void) {
    const char *folder = getenv("BENCH_DIR"), *rank = getenv("RANK");
    if (!folder || !rank || chdir(folder) != 0) return 2;
    stamps = open("stamps", O_WRONLY | O_APPEND);
    signal(SIGTERM, on_terminate);
    stamp("up");
    while (atoi(rank) != 0) pause();

    FILE *orders = fopen("orders", "r+");
    char order[64];
    for (int lines, pause_ms; fgets(order, sizeof order, orders);) {
        if (sscanf(order, "print %d %d", &lines, &pause_ms) != 2) break;
        print_steps(lines, pause_ms);
    }
    stamp("crash");
    return 7;
}
