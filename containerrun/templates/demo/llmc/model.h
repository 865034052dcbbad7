// The language model: the last few tokens are embedded and go through one hidden layer to predict the next.
#pragma once
#include "shards.h"

// Tokens are taken modulo VOCAB, so any shard will do. The demo's own are ASCII.
enum { VOCAB = 128, CONTEXT = 8, EMBED = 12, INPUTS = CONTEXT * EMBED, HIDDEN = 64 };
enum { PARAMETERS = VOCAB * EMBED + (INPUTS + 1) * HIDDEN + (HIDDEN + 1) * VOCAB };

// Gradients and the optimizer's moments have this shape too.
typedef union {
    struct {
        float embed[VOCAB][EMBED];
        float hidden[INPUTS][HIDDEN], hidden_bias[HIDDEN];
        float output[HIDDEN][VOCAB], output_bias[VOCAB];
    };
    float all[PARAMETERS];
} Weights;

void model_init(Weights *w);

// Returns the mean loss, and sets `gradient` unless it is NULL.
float model_loss(const Weights *w, const Sample *sample, Weights *gradient);

void model_print_text(const Weights *w, int length);
