# The target, its variables and the llmc/ folder have llm.c's names, so a run written for llm.c builds this too.
PRECISION ?= BF16
FORCE_NVCC_O ?= 3

ifeq ($(filter $(PRECISION),FP32 FP16 BF16),)
  $(error Invalid precision $(PRECISION), valid precisions are FP32 FP16 BF16)
endif

# Fused multiply-add would make the weights depend on the processor.
FLAGS = -std=gnu11 -O$(FORCE_NVCC_O) -ffp-contract=off -Wall -Wextra -DPRECISION='"$(PRECISION)"'

ifeq ($(NO_MULTI_GPU),1)
  $(info Multi-GPU (NCCL) is manually disabled)
  FLAGS += -DNO_MULTI_GPU
endif

.PHONY: train_gpt2cu clean

train_gpt2cu:
	$(CC) $(FLAGS) $(CFLAGS) llmc/*.c -lm -o $@

clean:
	rm -f train_gpt2cu
