#include "options.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "util.h"

// A flag with nowhere to put its value tunes GPUs: it is accepted and ignored.
typedef struct {
    const char *name, *help;
    const char **text;
    int *integer;
    float *real;
} Flag;

static _Noreturn void usage(const Flag *flags, size_t count) {
    fprintf(stderr, "Usage:   ./train_gpt2cu [options]\nOptions:\n");
    for (size_t i = 0; i < count; i++) fprintf(stderr, "  %-3s VALUE  %s\n", flags[i].name, flags[i].help);
    exit(1);
}

static void read_flags(Options *o, int argc, char **argv) {
    const Flag flags[] = {
        {"-i", "training shards, a glob", .text = &o->train_pattern},
        {"-j", "validation shards, a glob", .text = &o->val_pattern},
        {"-e", "a model .bin, or a descriptor such as d12 for fresh weights", .text = &o->load},
        {"-o", "folder for main.log and checkpoints", .text = &o->out_dir},
        {"-n", "steps between checkpoints (0: none)", .integer = &o->checkpoint_every},
        {"-nk", "checkpoints to keep (0: all)", .integer = &o->checkpoints_kept},
        {"-nm", "never delete a checkpoint at a multiple of this step", .integer = &o->major_every},
        {"-y", "1: resume from the newest checkpoint in -o", .integer = &o->resume},
        {"-b", "sequences in one rank's micro-batch", .integer = &o->batch_size},
        {"-t", "sequence length", .integer = &o->seq_len},
        {"-d", "tokens a step, over all ranks", .integer = &o->total_batch_size},
        {"-x", "steps (-1: one epoch)", .integer = &o->max_steps},
        {"-k", "learning rate schedule: cosine, linear, constant or wsd", .text = &o->schedule},
        {"-l", "learning rate", .real = &o->learning_rate},
        {"-u", "warm-up steps", .integer = &o->warmup_steps},
        {"-q", "fraction of the learning rate left at the end", .real = &o->final_lr_frac},
        {"-c", "weight decay", .real = &o->weight_decay},
        {"-sl", "skip an update whose loss has a higher z-score", .real = &o->skip_loss_z},
        {"-sg", "skip an update whose gradient norm has a higher z-score", .real = &o->skip_norm_z},
        {"-v", "steps between validations", .integer = &o->val_every},
        {"-m", "validation batches (-1: all)", .integer = &o->val_batches},
        {"-s", "steps between text samples (0: none)", .integer = &o->sample_every},
        {"-g", "length of a text sample", .integer = &o->sample_length},
        {"-a", "1: train on the first validation batch only", .integer = &o->overfit},
        {"-h", "1: mention that HellaSwag is skipped", .integer = &o->hellaswag},
        {"-pn", "world size", .integer = &o->world_size},
        {"-pr", "rank", .integer = &o->rank},
        {"-pg", "ranks a node", .integer = &o->ranks_per_node},
        {"-pi", "how ranks meet: fs or tcp", .text = &o->meet_by},
        {"-pf", "a folder that all ranks share, for -pi fs", .text = &o->sync_dir},
        {"-ps", "rank 0's IPv4 address, for -pi tcp", .text = &o->server_ip},
        {"-f", .help = "ignored (TF32)"},
        {"-w", "1: leave room for master weights in the state files", .integer = &o->master_weights},
        {"-ge", .help = "ignored (GELU fusion)"},
        {"-z", "1: lay the state files out as ZeRO does", .integer = &o->zero_stage},
        {"-r", .help = "ignored (recomputation)"},
        {"-lg", .help = "ignored (GPU logging)"},
    };
    for (int i = 1; i < argc; i += 2) {
        const Flag *flag = NULL;
        for (size_t k = 0; k < COUNT(flags); k++)
            if (strcmp(argv[i], flags[k].name) == 0) flag = &flags[k];
        if (!flag || i + 1 == argc) usage(flags, COUNT(flags));
        if (flag->text) *flag->text = argv[i + 1];
        if (flag->integer) *flag->integer = atoi(argv[i + 1]);  // as in llm.c, 1e4 means 1
        if (flag->real) *flag->real = atof(argv[i + 1]);
    }
}

Options options_parse(int argc, char **argv) {
    Options o = {
        .train_pattern = "dev/data/tinyshakespeare/tiny_shakespeare_train.bin",
        .val_pattern = "dev/data/tinyshakespeare/tiny_shakespeare_val.bin",
        .load = "gpt2_124M_bf16.bin",
        .batch_size = 4, .seq_len = 1024, .total_batch_size = -1, .max_steps = -1,
        .val_every = 20, .val_batches = 20, .sample_every = 20, .sample_length = 64,
        .schedule = "cosine", .learning_rate = 3e-4f, .final_lr_frac = 1, .master_weights = 1,
        .world_size = 1, .ranks_per_node = 8, .meet_by = "mpi", .sync_dir = "", .server_ip = "",
    };
    read_flags(&o, argc, argv);
#ifdef NO_MULTI_GPU
    printf("Multi-GPU support is disabled. Using a single GPU.\n");
    o.world_size = 1;
    o.rank = 0;
#endif
    assert(o.batch_size > 0 && o.seq_len > 0 && o.ranks_per_node > 0 && o.warmup_steps >= 0);
    assert(0 <= o.rank && o.rank < o.world_size);
    assert(strlen(o.sync_dir) < 256);
    assert(o.out_dir ? strlen(o.out_dir) < 400 : o.resume != 1);

    int tokens_per_fwdbwd = o.batch_size * o.seq_len * o.world_size;
    if (o.total_batch_size == -1) o.total_batch_size = tokens_per_fwdbwd;
    assert(o.total_batch_size > 0 && o.total_batch_size % tokens_per_fwdbwd == 0);
    if (o.overfit == 1) o.train_pattern = o.val_pattern;
    return o;
}
