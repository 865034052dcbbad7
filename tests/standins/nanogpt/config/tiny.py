out_dir = "out-tiny"
eval_interval = 5
max_iters = 4 * eval_interval
