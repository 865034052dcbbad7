steps: 20
checkpoint_every: 5
batch_size: 16
learning_rate: 0.05
