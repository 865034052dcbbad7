// llm.c's command line.
#pragma once

typedef struct {
    const char *train_pattern, *val_pattern, *load, *out_dir, *schedule;
    int batch_size, seq_len, total_batch_size, max_steps;
    int checkpoint_every, checkpoints_kept, major_every, resume;
    int val_every, val_batches, sample_every, sample_length, overfit, hellaswag;
    int warmup_steps, master_weights, zero_stage;
    float learning_rate, final_lr_frac, weight_decay, skip_loss_z, skip_norm_z;
    int world_size, rank, ranks_per_node;
    const char *meet_by, *sync_dir, *server_ip;
} Options;

Options options_parse(int argc, char **argv);
