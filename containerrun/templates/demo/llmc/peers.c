#include "peers.h"

#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "util.h"

enum { TCP_PORT = 12345, MAX_ADDRESSES = 64, POLL_MS = 10 };
enum { PATIENCE_MS = 120000 };  // a network cut that is shorter than this is survived

// Where rank 0 listens. The id keeps out the ranks of another run.
typedef struct {
    unsigned id, port;
    int count;
    struct in_addr addresses[MAX_ADDRESSES];
} Invitation;

typedef struct {
    unsigned id;
    int rank, world_size;
} Greeting;

static int rank, world_size;
static int *sockets;  // by the peer's rank

static _Noreturn void lost(int peer) {
    printf("[NCCL ERROR] on rank %d, talking to rank %d: remote process exited or there was a network error\n", rank,
           peer);
    sleep_ms(250);  // a GPU process takes a while to exit, so the peer that caused this is gone first
    exit(1);
}

// On a socket with a timeout, a call fails with EINTR when its process is suspended and continued.
static bool send_all(int fd, const void *data, size_t bytes) {
    for (ssize_t n = 0; bytes > 0; data = (const char *)data + n, bytes -= n) {
        while ((n = send(fd, data, bytes, MSG_NOSIGNAL)) < 0 && errno == EINTR) {}
        if (n <= 0) return false;
    }
    return true;
}

static bool receive_all(int fd, void *data, size_t bytes) {
    for (ssize_t n = 0; bytes > 0; data = (char *)data + n, bytes -= n) {
        while ((n = recv(fd, data, bytes, 0)) < 0 && errno == EINTR) {}
        if (n <= 0) return false;
    }
    return true;
}

static void set_option(int fd, int level, int name, int value) { setsockopt(fd, level, name, &value, sizeof value); }

static void set_timeout(int fd, int name, int seconds) {
    setsockopt(fd, SOL_SOCKET, name, &(struct timeval){.tv_sec = seconds}, sizeof(struct timeval));
}

// From now on, wait for ever for a slow peer, but not for a machine that is gone.
static void keep(int fd, int peer) {
    set_timeout(fd, SO_SNDTIMEO, 0);
    set_timeout(fd, SO_RCVTIMEO, 0);
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, 5);
    set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, 5);
    set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, PATIENCE_MS / 5000);
    set_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, PATIENCE_MS);
    sockets[peer] = fd;
}

static int listen_at(struct in_addr ip, unsigned *port) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(*port), .sin_addr = ip};
    socklen_t size = sizeof address;
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    if (bind(fd, (struct sockaddr *)&address, size) != 0 || listen(fd, SOMAXCONN) != 0)
        die("Bind failed on %s:%u: %s", inet_ntoa(ip), *port, strerror(errno));
    getsockname(fd, (struct sockaddr *)&address, &size);
    *port = ntohs(address.sin_port);
    return fd;
}

static void admit_peers(int listener, unsigned id) {
    for (int joined = 1; joined < world_size;) {
        Greeting g;
        int fd = accept(listener, NULL, NULL);
        if (fd < 0) die("Accept failed: %s", strerror(errno));
        set_timeout(fd, SO_RCVTIMEO, PATIENCE_MS / 1000);
        bool expected = receive_all(fd, &g, sizeof g) && g.id == id && g.world_size == world_size && 0 < g.rank &&
                        g.rank < world_size && !sockets[g.rank];
        if (expected && send_all(fd, &(Greeting){id, 0, world_size}, sizeof g)) {
            keep(fd, g.rank);
            joined++;
        } else {
            close(fd);
        }
    }
    close(listener);
}

// Returns 0 or an errno. Whoever answers but is not our rank 0 counts as a refusal.
static int call(const Invitation *invitation, struct in_addr ip) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(invitation->port), .sin_addr = ip};
    Greeting g = {invitation->id, rank, world_size};
    int fd = socket(AF_INET, SOCK_STREAM, 0), error = ECONNREFUSED;
    set_timeout(fd, SO_SNDTIMEO, 1);
    set_timeout(fd, SO_RCVTIMEO, PATIENCE_MS / 1000);
    if (connect(fd, (struct sockaddr *)&address, sizeof address) != 0) {
        error = errno;
    } else if (send_all(fd, &g, sizeof g) && receive_all(fd, &g, sizeof g) && g.id == invitation->id && g.rank == 0) {
        keep(fd, 0);
        return 0;
    }
    close(fd);
    return error;
}

// If rank 0 is known to have listened, a refusal at every address means that it is gone.
static void join(const Invitation *invitation, bool has_listened) {
    for (double deadline = now_ms() + PATIENCE_MS; now_ms() < deadline; sleep_ms(POLL_MS)) {
        int refusals = 0;
        for (int i = 0; i < invitation->count; i++) {
            int error = call(invitation, invitation->addresses[i]);
            if (!error) return;
            refusals += error == ECONNREFUSED;
        }
        if (has_listened && refusals == invitation->count) break;
    }
    lost(0);
}

// Lists every address, as there may be no default route to say which one matters. Loopback is the last resort.
static void write_invitation(const char *path, unsigned id, unsigned port) {
    char draft[320];
    snprintf(draft, sizeof draft, "%s.tmp", path);
    FILE *file = open_file(draft, "w");
    fprintf(file, "%u %u", id, port);
    struct ifaddrs *interfaces;
    if (getifaddrs(&interfaces) == 0) {
        for (struct ifaddrs *i = interfaces; i; i = i->ifa_next) {
            if (!i->ifa_addr || i->ifa_addr->sa_family != AF_INET) continue;
            struct in_addr ip = ((struct sockaddr_in *)i->ifa_addr)->sin_addr;
            if (ntohl(ip.s_addr) >> 24 != IN_LOOPBACKNET) fprintf(file, " %s", inet_ntoa(ip));
        }
        freeifaddrs(interfaces);
    }
    fprintf(file, " 127.0.0.1\n");
    close_file(file, draft);
    if (rename(draft, path) != 0) die("Error: Failed to write '%s': %s", path, strerror(errno));
}

// As in llm.c, this takes whatever file is there, even an earlier run's.
static Invitation read_invitation(const char *path) {
    FILE *file;
    while (!(file = fopen(path, "r"))) sleep_ms(POLL_MS);
    Invitation invitation = {0};
    char word[16];
    if (fscanf(file, "%u %u", &invitation.id, &invitation.port) == 2)
        while (invitation.count < MAX_ADDRESSES && fscanf(file, "%15s", word) == 1)
            invitation.count += inet_pton(AF_INET, word, &invitation.addresses[invitation.count]);
    fclose(file);
    return invitation;
}

static void meet_by_file(const char *folder) {
    char path[300];
    snprintf(path, sizeof path, "%s/ncclUniqueId.sync", folder);
    if (rank == 0) {
        uint64_t random = now_ms() * 1000 + getpid();
        unsigned id = random_next(&random), port = 0;
        int listener = listen_at((struct in_addr){INADDR_ANY}, &port);
        write_invitation(path, id, port);
        admit_peers(listener, id);
    } else {
        Invitation invitation = read_invitation(path);
        join(&invitation, true);
    }
}

static void meet_by_tcp(const char *ip) {
    Invitation invitation = {.port = TCP_PORT, .count = 1};
    if (inet_pton(AF_INET, ip, invitation.addresses) != 1) die("Invalid address: -ps '%s' is not IPv4", ip);
    if (rank == 0) admit_peers(listen_at(invitation.addresses[0], &invitation.port), invitation.id);
    else join(&invitation, false);
}

void peers_meet(const Options *o) {
    rank = o->rank;
    world_size = o->world_size;
    sockets = calloc(world_size, sizeof *sockets);
#ifdef NO_MULTI_GPU
    return;
#endif
    if (strcmp(o->meet_by, "fs") == 0) meet_by_file(o->sync_dir);
    else if (strcmp(o->meet_by, "tcp") == 0) meet_by_tcp(o->server_ip);
    else if (strcmp(o->meet_by, "mpi") == 0) die("MPI support is disabled. Pass -pi fs -pf DIR or -pi tcp -ps IPV4.");
    else die("Invalid NCCL init method: %s", o->meet_by);
}

void peers_average(float *values, int count) {
    size_t bytes = count * sizeof *values;
    if (rank > 0) {
        if (!send_all(sockets[0], values, bytes) || !receive_all(sockets[0], values, bytes)) lost(0);
        return;
    }
    float theirs[count];
    for (int peer = 1; peer < world_size; peer++) {
        if (!receive_all(sockets[peer], theirs, bytes)) lost(peer);
        for (int i = 0; i < count; i++) values[i] += theirs[i];
    }
    for (int i = 0; i < count; i++) values[i] /= world_size;
    for (int peer = 1; peer < world_size; peer++)
        if (!send_all(sockets[peer], values, bytes)) lost(peer);
}

void peers_barrier(void) { peers_average(&(float){0}, 1); }
