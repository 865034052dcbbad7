#include "model.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "util.h"

typedef struct {
    int context[CONTEXT];
    float input[INPUTS], hidden[HIDDEN], probability[VOCAB];
} Activations;

static void add_scaled(float *restrict to, const float *restrict from, float scale, int n) {
    for (int i = 0; i < n; i++) to[i] += scale * from[i];
}

// Four running sums let the compiler vectorize without reordering anything. n is a multiple of 4.
static float dot(const float *a, const float *b, int n) {
    float sum[4] = {0};
    for (int i = 0; i < n; i += 4)
        for (int k = 0; k < 4; k++) sum[k] += a[i + k] * b[i + k];
    return sum[0] + sum[1] + sum[2] + sum[3];
}

static void clear_context(Activations *a) {
    for (int i = 0; i < CONTEXT; i++) a->context[i] = '\n';
}

// Appends a token to the context and predicts the next.
static void forward(const Weights *w, Activations *a, int token) {
    memmove(a->context, a->context + 1, sizeof a->context - sizeof *a->context);
    a->context[CONTEXT - 1] = token % VOCAB;
    for (int i = 0; i < CONTEXT; i++) memcpy(a->input + i * EMBED, w->embed[a->context[i]], sizeof *w->embed);

    memcpy(a->hidden, w->hidden_bias, sizeof a->hidden);
    for (int i = 0; i < INPUTS; i++) add_scaled(a->hidden, w->hidden[i], a->input[i], HIDDEN);
    for (int i = 0; i < HIDDEN; i++) a->hidden[i] = a->hidden[i] < 0 ? 0 : a->hidden[i];

    float *p = a->probability, total = 0;
    memcpy(p, w->output_bias, sizeof a->probability);
    for (int i = 0; i < HIDDEN; i++) add_scaled(p, w->output[i], a->hidden[i], VOCAB);
    // The maximum is not subtracted first, so a wild learning rate overflows to nan as it does in a deep model.
    for (int i = 0; i < VOCAB; i++) total += p[i] = expf(p[i]);
    for (int i = 0; i < VOCAB; i++) p[i] /= total;
}

static void backward(const Weights *w, const Activations *a, int target, float scale, Weights *g) {
    float d_logit[VOCAB], d_hidden[HIDDEN];
    for (int i = 0; i < VOCAB; i++) {
        float error = a->probability[i] - (i == target);
        d_logit[i] = fabsf(error) < 1e-12f ? 0 : error * scale;  // subnormal numbers are very slow
    }
    add_scaled(g->output_bias, d_logit, 1, VOCAB);
    for (int i = 0; i < HIDDEN; i++) {
        add_scaled(g->output[i], d_logit, a->hidden[i], VOCAB);
        d_hidden[i] = a->hidden[i] > 0 ? dot(w->output[i], d_logit, VOCAB) : 0;
    }
    add_scaled(g->hidden_bias, d_hidden, 1, HIDDEN);
    for (int i = 0; i < INPUTS; i++) {
        add_scaled(g->hidden[i], d_hidden, a->input[i], HIDDEN);
        g->embed[a->context[i / EMBED]][i % EMBED] += dot(w->hidden[i], d_hidden, HIDDEN);
    }
}

void model_init(Weights *w) {
    const char *seed = getenv("DEMO_SEED");
    uint64_t random = seed ? strtoull(seed, NULL, 10) : 1;
    for (int i = 0; i < PARAMETERS; i++) w->all[i] = 0.2f * (random_unit(&random) - 0.5f);
}

float model_loss(const Weights *w, const Sample *sample, Weights *gradient) {
    float loss = 0, count = sample->rows * sample->length;
    if (gradient) memset(gradient, 0, sizeof *gradient);
    for (int row = 0; row < sample->rows; row++) {
        const uint16_t *tokens = sample->tokens + row * (sample->length + 1);
        Activations a;
        clear_context(&a);
        for (int t = 0; t < sample->length; t++) {
            int target = tokens[t + 1] % VOCAB;
            forward(w, &a, tokens[t]);
            loss -= logf(a.probability[target]);
            if (gradient) backward(w, &a, target, 1 / count, gradient);
        }
    }
    return loss / count;
}

void model_print_text(const Weights *w, int length) {
    uint64_t random = 1;
    Activations a;
    clear_context(&a);
    for (int t = 1, token = '\n'; t < length; t++) {
        forward(w, &a, token);
        float left = random_unit(&random);
        for (token = 0; token < VOCAB - 1 && (left -= a.probability[token]) > 0;) token++;
        putchar(isprint(token) || token == '\n' ? token : '?');
    }
}
