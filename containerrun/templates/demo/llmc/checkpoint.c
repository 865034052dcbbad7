#include "checkpoint.h"

#include <assert.h>
#include <dirent.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "peers.h"
#include "util.h"

enum { MODEL_MAGIC = 20240326, STATE_MAGIC = 20240527, STATE_VERSION = 1 };
#define MODEL_VERSION (strcmp(PRECISION, "FP32") == 0 ? 3 : 5)

// Places in a header. Those from 250 up, which llm.c leaves at zero, are our own.
enum { MAGIC = 0, VERSION = 1, MAX_SEQ_LEN = 2, WORLD_SIZE = 2, RANK = 3, STEP = 10 };
enum { SHARD_COUNT = 250, BATCH_SIZE, SEQ_LEN, BODY_BYTES, BODY_CHECKSUM };

typedef struct {
    char model[512], state[512], done[512];
} Paths;

static Paths paths_at(int step, const Options *o) {
    Paths p;
    snprintf(p.model, sizeof p.model, "%s/model_%08d.bin", o->out_dir, step);
    snprintf(p.state, sizeof p.state, "%s/state_%08d_%05d.bin", o->out_dir, step, o->rank);
    snprintf(p.done, sizeof p.done, "%s/DONE_%08d", o->out_dir, step);
    return p;
}

static void save(const char *path, Header header, const void *body, size_t bytes) {
    header[BODY_BYTES] = bytes;
    header[BODY_CHECKSUM] = checksum(body, bytes);
    FILE *file = open_file(path, "wb");
    write_file(file, header, sizeof(Header), path);
    write_file(file, body, bytes, path);
    close_file(file, path);
}

static void load_body(FILE *file, const Header header, void *body, size_t bytes, const char *path) {
    read_file(file, body, bytes, path);
    if (fgetc(file) != EOF || checksum(body, bytes) != (uint32_t)header[BODY_CHECKSUM])
        die("Error: '%s' is corrupt, or was not written by the demo trainer", path);
}

static void load_model(State *state, const char *path, bool may_be_fresh) {
    Header header;
    FILE *file = open_file(path, "rb");
    read_file(file, header, sizeof header, path);
    if (header[MAGIC] != MODEL_MAGIC) die("Bad magic model file %s", path);
    if (header[VERSION] != 3 && header[VERSION] != 5) die("Bad version in model file %s", path);
    if (header[VERSION] != MODEL_VERSION)
        die("Precision is configured as %s but model at %s is not.", PRECISION, path);
    state->max_seq_len = header[MAX_SEQ_LEN];

    // BODY_BYTES tells a bare header from a checkpoint that was cut off after its header.
    bool bare = header[BODY_BYTES] == 0 && ungetc(fgetc(file), file) == EOF;
    if (bare && may_be_fresh) model_init(&state->weights);
    else load_body(file, header, &state->weights, sizeof state->weights, path);
    fclose(file);
}

static void load_optimizer(State *state, const char *path, const Options *o) {
    Header header;
    FILE *file = open_file(path, "rb");
    read_file(file, header, sizeof header, path);
    assert(header[MAGIC] == STATE_MAGIC && header[VERSION] == STATE_VERSION);
    assert(header[WORLD_SIZE] == o->world_size && header[RANK] == o->rank && header[STEP] == state->step);
    assert(header[SHARD_COUNT] == state->shard_count);
    assert(header[BATCH_SIZE] == o->batch_size && header[SEQ_LEN] == o->seq_len);
    load_body(file, header, &state->moments, sizeof state->moments, path);
    fclose(file);
}

void checkpoint_start(State *state, const Options *o) {
    const char *suffix = strrchr(o->load, '.');
    int size;
    if (suffix && strcmp(suffix, ".bin") == 0) {
        load_model(state, o->load, true);
        return;
    }
    // Whatever size the descriptor asks for, the model is the same small one.
    if (sscanf(o->load, "d%d", &size) == 1 || sscanf(o->load, "gpt2:d%d", &size) == 1) state->max_seq_len = 1024;
    else if (sscanf(o->load, "gpt3:c%d", &size) == 1) state->max_seq_len = 2048;
    else die("Unsupported model descriptor: %s", o->load);
    model_init(&state->weights);
}

static int newest_step(const char *path) {
    int newest = -1, step;
    DIR *folder = opendir(path);
    if (!folder) return -1;
    for (struct dirent *entry; (entry = readdir(folder));)
        if (sscanf(entry->d_name, "DONE_%d", &step) == 1) newest = MAX(newest, step);
    closedir(folder);
    return newest;
}

int checkpoint_resume(State *state, const Options *o) {
    int step = newest_step(o->out_dir);
    if (step < 0) return 0;
    Paths paths = paths_at(step, o);
    state->step = step;
    load_model(state, paths.model, false);
    load_optimizer(state, paths.state, o);
    return 1;
}

static void delete_old(int newest, const Options *o) {
    int step = newest - o->checkpoints_kept * o->checkpoint_every;
    if (o->checkpoints_kept <= 0 || step <= 0 || (o->major_every && step % o->major_every == 0)) return;
    Paths paths = paths_at(step, o);
    if (o->rank == 0) printf("Deleting checkpoint at step %d\n", step);
    if (o->rank == 0) remove(paths.model);
    remove(paths.state);
    if (o->rank == 0) remove(paths.done);
}

void checkpoint_save(const State *state, const Options *o) {
    Paths paths = paths_at(state->step, o);
    if (o->rank == 0) {
        printf("Writing checkpoint at step %d\n", state->step);
        Header header = {MODEL_MAGIC, MODEL_VERSION, state->max_seq_len, VOCAB};
        save(paths.model, header, &state->weights, sizeof state->weights);
    }
    Header header = {
        STATE_MAGIC, STATE_VERSION, [WORLD_SIZE] = o->world_size, [RANK] = o->rank, [STEP] = state->step,
        [SHARD_COUNT] = state->shard_count, [BATCH_SIZE] = o->batch_size, [SEQ_LEN] = o->seq_len,
    };
    save(paths.state, header, &state->moments, sizeof state->moments);
    peers_barrier();  // DONE says that every rank's file is whole
    if (o->rank == 0) close_file(open_file(paths.done, "w"), paths.done);
    delete_old(state->step, o);
}
