# For the torchrun, accelerate and per-rank launchers. The workspace is mounted, not copied.
#
#   docker build -t trainer --build-arg PACKAGES="accelerate transformers" images/pytorch
#
# Take the -devel tag for packages that compile CUDA code, such as DeepSpeed.
ARG BASE=pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime
FROM ${BASE}

# torch.compile needs a C++ compiler, and NCCL needs the verbs libraries to use InfiniBand.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl g++ git ibverbs-providers libibverbs1 \
    && rm -rf /var/lib/apt/lists/*

ARG PACKAGES=accelerate
RUN PIP_BREAK_SYSTEM_PACKAGES=1 python -m pip install --no-cache-dir ${PACKAGES}
