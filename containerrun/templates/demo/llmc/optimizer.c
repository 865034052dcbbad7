#include "optimizer.h"

#include <math.h>
#include <string.h>

#include "util.h"

float learning_rate_at(int step, int steps, const Options *o) {
    float done = (float)(step - o->warmup_steps) / (steps - o->warmup_steps), left;
    if (strcmp(o->schedule, "constant") == 0) return o->learning_rate;
    if (strcmp(o->schedule, "cosine") == 0) left = (1 + cosf(M_PI * done)) / 2;
    else if (strcmp(o->schedule, "linear") == 0) left = 1 - done;
    else if (strcmp(o->schedule, "wsd") == 0) left = 1 - sqrtf(fmaxf(0, 5.0f * step / steps - 4));
    else die("Unknown learning rate scheduler type: %s", o->schedule);

    if (step < o->warmup_steps) return o->learning_rate * (step + 1) / o->warmup_steps;
    return o->learning_rate * (o->final_lr_frac + (1 - o->final_lr_frac) * left);
}

float gradient_norm(const Weights *gradient) {
    float sum = 0;
    for (int i = 0; i < PARAMETERS; i++) sum += gradient->all[i] * gradient->all[i];
    return sqrtf(sum);
}

void adamw_update(Weights *w, Moments *moments, const Weights *gradient, float rate, float decay, int step) {
    const float beta1 = 0.9f, beta2 = 0.95f;
    float clip = 1 / fmaxf(1, gradient_norm(gradient));
    float unbias1 = 1 - powf(beta1, step + 1), unbias2 = 1 - powf(beta2, step + 1);
    for (int i = 0; i < PARAMETERS; i++) {
        float g = gradient->all[i] * clip;
        float mean = moments->mean.all[i] = beta1 * moments->mean.all[i] + (1 - beta1) * g;
        float square = moments->square.all[i] = beta2 * moments->square.all[i] + (1 - beta2) * g * g;
        w->all[i] -= rate * (mean / unbias1 / (sqrtf(square / unbias2) + 1e-8f) + decay * w->all[i]);
    }
}

float z_score(History *history, float value) {
    history->values[history->seen++ % HISTORY] = value;
    if (history->seen <= HISTORY) return NAN;
    double mean = 0, variance = 0;
    for (int i = 0; i < HISTORY; i++) mean += history->values[i] / HISTORY;
    for (int i = 0; i < HISTORY; i++) variance += pow(history->values[i] - mean, 2) / HISTORY;
    return variance == 0 ? 0 : (value - mean) / sqrt(variance);
}
