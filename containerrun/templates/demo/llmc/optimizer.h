// AdamW, the learning rate, and the z-scores that spot a bad step.
#pragma once
#include "model.h"

typedef struct {
    Weights mean, square;
} Moments;

enum { HISTORY = 128 };

typedef struct {
    float values[HISTORY];
    int seen;
} History;

// `step` counts from 0.
float learning_rate_at(int step, int steps, const Options *o);
float gradient_norm(const Weights *gradient);
void adamw_update(Weights *w, Moments *moments, const Weights *gradient, float rate, float decay, int step);

// Records a value and says how unusual it is. As in llm.c, that is nan until the history is full.
float z_score(History *history, float value);
