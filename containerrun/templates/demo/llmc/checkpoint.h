// Models and checkpoints, with llm.c's file names and headers. The bodies are this model's own, always in float32.
#pragma once
#include "optimizer.h"

typedef struct {
    Weights weights;
    Moments moments;
    int step, max_seq_len, shard_count;
} State;

// Begins at step 0 from -e: a descriptor, a model file, or just the header of one, which means fresh weights.
void checkpoint_start(State *state, const Options *o);

// Continues from the newest complete checkpoint in -o. Returns 0 if there is none.
int checkpoint_resume(State *state, const Options *o);

// All ranks call this together. It also deletes the checkpoint that -nk no longer keeps.
void checkpoint_save(const State *state, const Options *o);
