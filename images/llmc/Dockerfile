# For building and running llm.c. The base has nvcc, make, cuBLAS and NCCL; the workspace is mounted, not copied.
#
#   docker build -t llmc images/llmc
#   docker build -t llmc --build-arg CUDNN=1 images/llmc     for `make train_gpt2cu USE_CUDNN=1`
#
# The base's CUDA must be new enough for the GPU, and no newer than the host's driver supports.
ARG BASE=nvidia/cuda:12.2.2-devel-ubuntu22.04
FROM ${BASE}

# Without a match here llm.c's Makefile quietly builds for one GPU.
RUN dpkg -l | grep -q nccl

# llm.c's Makefile looks for the frontend's headers in $HOME/cudnn-frontend and ./cudnn-frontend, and nowhere else.
# Where a container is given another HOME, add HOME=/home/llmc to the make command.
ENV HOME=/home/llmc
RUN install -d -m 1777 "$HOME"

ARG CUDNN=0
ARG CUDNN_FRONTEND=v1.5.2
RUN if [ "$CUDNN" = 1 ]; then \
        apt-get update \
        && apt-get install -y --no-install-recommends ca-certificates git "libcudnn9-dev-cuda-${CUDA_VERSION%%.*}" \
        && git clone --depth 1 --branch "$CUDNN_FRONTEND" \
            https://github.com/NVIDIA/cudnn-frontend.git "$HOME/cudnn-frontend" \
        && rm -rf /var/lib/apt/lists/*; \
    fi
