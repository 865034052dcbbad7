// Slowness and faults on request, for trying out a run manager. runs.toml describes the variables.
#pragma once
#include <stdbool.h>

// Waits until DEMO_STEP_MS have passed since `start_ms`.
void knobs_pace(double start_ms);

// Fires DEMO_FAULT if it names this rank and step (0 is start-up). Returns true if the weights should become nan.
bool knobs_fault(int rank, int step);
