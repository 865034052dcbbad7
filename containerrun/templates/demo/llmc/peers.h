// What NCCL does for llm.c, over plain TCP: every rank has one connection, to rank 0.
#pragma once
#include "options.h"

// Returns when this rank is connected: on rank 0, when all are.
void peers_meet(const Options *o);

// Replaces the values by their mean over all ranks. They are added in rank order, so the result is repeatable.
void peers_average(float *values, int count);

void peers_barrier(void);
