// Models and checkpoints, with llm.c's file names, headers and sizes. This model's own numbers, always in float32,
// are at the start of the room that llm.c's would take.
#pragma once
#include "optimizer.h"

typedef struct {
    Weights weights;
    Moments moments;
    const Shards *shards;
    int step, max_seq_len;
} State;

// Begins at step 0 from -e: a descriptor, a model file, or just the header of one, which means fresh weights.
void checkpoint_start(State *state, const Options *o);

// Continues from the newest complete checkpoint in -o. Returns 0 if there is none.
int checkpoint_resume(State *state, const Options *o);

// All ranks call this together. It also deletes the checkpoint that -nk no longer keeps.
void checkpoint_save(const State *state, const Options *o);
