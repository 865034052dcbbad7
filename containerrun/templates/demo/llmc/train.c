// A stand-in for llm.c's train_gpt2cu: its flags, output and files, around a model small enough for a CPU.
//
// It keeps llm.c's awkward habits on purpose: stdout is never flushed, no signal is handled, and nan is no error.
#include <math.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/stat.h>

#include "checkpoint.h"
#include "knobs.h"
#include "peers.h"
#include "util.h"

#define print0(...) (void)(options.rank == 0 && printf(__VA_ARGS__))

static Options options;
static State state;
static Shards train_shards, val_shards;
static int steps, micro_batches;

__attribute__((format(printf, 2, 3))) static void main_log(const char *mode, const char *format, ...) {
    if (options.rank != 0 || !options.out_dir) return;
    char path[512];
    snprintf(path, sizeof path, "%s/main.log", options.out_dir);
    FILE *file = open_file(path, mode);
    va_list args;
    va_start(args, format);
    vfprintf(file, format, args);
    va_end(args);
    close_file(file, path);
}

static void fire_fault(int step) {
    if (knobs_fault(options.rank, step)) state.weights.output_bias[0] = NAN;
}

// Returns whether it found a checkpoint to resume from.
static bool load(void) {
    train_shards = shards_open(options.train_pattern, &options);
    val_shards = shards_open(options.val_pattern, &options);
    steps = options.max_steps == -1 ? train_shards.tokens / options.total_batch_size : options.max_steps;
    micro_batches = options.total_batch_size / (options.batch_size * options.seq_len * options.world_size);
    if (options.val_batches == -1) options.val_batches = val_shards.batches;

    state.shards = &train_shards;
    bool resumed = options.resume == 1 && checkpoint_resume(&state, &options);
    if (!resumed) checkpoint_start(&state, &options);
    if (options.seq_len > state.max_seq_len)
        die("Error: -t %d is longer than the model's maximum of %d", options.seq_len, state.max_seq_len);
    if (resumed) printf("rank %d: resuming from step %d\n", options.rank, state.step);
    return resumed;
}

// Ranks that see different folders could otherwise train on from different steps.
static void check_same_step(void) {
    float mean = state.step % 1024;  // small enough to average exactly
    peers_average(&mean, 1);
    if (mean != state.step % 1024) die("Error: rank %d is at step %d and another is not", options.rank, state.step);
}

static void describe(void) {
    print0("demo trainer: %d parameters on the CPU, precision %s, %lld train tokens, %d steps\n", PARAMETERS,
           PRECISION, (long long)train_shards.tokens, steps);
    print0("batch_size B=%d * seq_len T=%d * num_processes=%d and total_batch_size=%d\n", options.batch_size,
           options.seq_len, options.world_size, options.total_batch_size);
    print0("=> setting grad_accum_steps=%d\n", micro_batches);
    if (options.total_batch_size > SAMPLE_TOKENS)
        print0("training on a sample of each batch: at most %d of its %d tokens\n", SAMPLE_TOKENS,
               options.total_batch_size);
    if (options.hellaswag) print0("HellaSwag eval not found, skipping its evaluation\n");
}

static void validate(void) {
    Sample sample = shards_sample(&val_shards, 0, options.val_batches, &options);
    float loss = model_loss(&state.weights, &sample, NULL);
    peers_average(&loss, 1);
    print0("val loss %f\n", loss);
    main_log("a", "s:%d tel:%.4f\n", state.step, loss);
}

static void generate(void) {
    printf("generating:\n---\n");
    model_print_text(&state.weights, options.sample_length);
    printf("\n---\n");
}

// Returns how long it took, in milliseconds.
static double train_step(void) {
    static History losses, norms;
    static Weights gradient;
    double start_ms = now_ms();
    fire_fault(state.step + 1);

    int64_t first = options.overfit == 1 ? 0 : (int64_t)state.step * micro_batches;
    Sample sample = shards_sample(&train_shards, first, micro_batches, &options);
    float loss = model_loss(&state.weights, &sample, &gradient);
    peers_average(&loss, 1);
    peers_average(gradient.all, PARAMETERS);

    float rate = learning_rate_at(state.step, steps, &options), norm = gradient_norm(&gradient);
    float loss_z = z_score(&losses, loss), norm_z = z_score(&norms, norm);
    if (options.skip_loss_z && loss_z > options.skip_loss_z)
        print0("skipping update due to loss z-score of %f\n", loss_z);
    else if (options.skip_norm_z && norm_z > options.skip_norm_z)
        print0("skipping update due to grad z-score of %f\n", norm_z);
    else
        adamw_update(&state.weights, &state.moments, &gradient, rate, options.weight_decay, state.step);

    knobs_pace(start_ms);
    double ms = now_ms() - start_ms;
    print0("step %4d/%d | loss %7.6f (%+.2fz)| norm %6.4f (%+.2fz)| lr %.2e | %.2f ms | %.1f%% bf16 MFU | %.0f tok/s\n",
           state.step + 1, steps, loss, loss_z, norm, norm_z, rate, ms, 0.0, options.total_batch_size * 1000.0 / ms);
    main_log("a", "s:%d trl:%.4f lr:%.6f norm:%.2f\n", state.step, loss, rate, norm);
    return ms;
}

// Whether something that happens every so many steps, and at the end, is due.
static bool due(int every) { return every > 0 && (state.step == steps || (state.step > 0 && state.step % every == 0)); }

int main(int argc, char **argv) {
    options = options_parse(argc, argv);
    printf("rank %d of %d: starting, local rank %d\n", options.rank, options.world_size,
           options.rank % options.ranks_per_node);
    bool poisoned = knobs_fault(options.rank, 0);
    peers_meet(&options);
    bool resumed = load();
    if (poisoned) state.weights.output_bias[0] = NAN;
    check_same_step();
    describe();
    if (options.out_dir) mkdir(options.out_dir, 0777);
    if (options.resume == 0) main_log("w", "%s", "");
    if (options.val_every == 0) raise(SIGFPE);  // llm.c divides by it

    int first_step = state.step;
    double total_ms = 0;
    for (; state.step <= steps; state.step++) {
        bool just_loaded = resumed && state.step == first_step;
        if (state.step == 0 || due(options.val_every)) validate();
        if (options.rank == 0 && due(options.sample_every)) generate();
        if (options.out_dir && !just_loaded && due(options.checkpoint_every)) checkpoint_save(&state, &options);
        if (state.step < steps) total_ms += train_step();
    }
    print0("total average iteration time: %f ms\n", total_ms / MAX(1, steps - first_step));
    printf("rank %d of %d: done, weights checksum %08x\n", options.rank, options.world_size,
           checksum(&state.weights, sizeof state.weights));
    return 0;
}
