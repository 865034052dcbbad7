# Real DDP on CPUs. Only MULTI_GPU makes accelerate start several workers: MULTI_CPU runs one and exits 0.
# The script then asks for the CPU, which selects gloo.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"
num_machines: 1
num_processes: 2
machine_rank: 0
rdzv_backend: static
same_network: true
use_cpu: false
