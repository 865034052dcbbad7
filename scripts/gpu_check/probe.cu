// A CUDA program that says where it runs, and goes wrong on request. Each rank takes the device of its LOCAL_RANK.
//
//   probe where             print the card's UUID, and the architecture of the kernel that ran on it
//   probe work STOP_FILE    hold some memory and keep the card busy, until that file exists
//   probe out-of-memory     ask for more than the card has, which takes nothing from it
//   probe illegal-address   write to an address that is not mapped
#include <cuda_runtime.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef SIMULATED
#include "simulated_cuda.h"
#else
#define KERNEL __global__
#define LAUNCH(kernel, blocks, threads, ...) kernel<<<blocks, threads>>>(__VA_ARGS__)
#endif

#define CHECK(call) check(call, __LINE__)

static void check(cudaError_t error, int line) {
    if (error == cudaSuccess) return;
    fprintf(stderr, "CUDA error at probe.cu:%d: %s\n", line, cudaGetErrorString(error));
    exit(1);
}

static void finish() {
    CHECK(cudaGetLastError());
    CHECK(cudaDeviceSynchronize());
}

KERNEL void write_architecture(int *out) {
#if defined(__CUDA_ARCH__)
    *out = __CUDA_ARCH__ / 10;
#elif defined(SIMULATED)
    *out = __CUDA_ARCH_LIST__ / 10;
#endif
}

// Short enough for a card that also drives a screen.
KERNEL void compute(float *out, int rounds) {
    float value = 0.5f;
    for (int round = 0; round < rounds; round++) value = 3.9f * value * (1 - value);
    *out = value;
}

static void where(const cudaDeviceProp &card) {
    int visible, architecture, *out;
    CHECK(cudaGetDeviceCount(&visible));
    CHECK(cudaMalloc((void **)&out, sizeof *out));
    LAUNCH(write_architecture, 1, 1, out);
    finish();
    CHECK(cudaMemcpy(&architecture, out, sizeof architecture, cudaMemcpyDeviceToHost));
    printf("uuid=GPU");
    for (int i = 0; i < 16; i++) {
        bool starts_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
        printf("%s%02x", starts_group ? "-" : "", (unsigned char)card.uuid.bytes[i]);
    }
    printf("\nvisible=%d\narchitecture=%d\nvariable=%s\n", visible, architecture, getenv("CUDA_VISIBLE_DEVICES"));
}

static void work(const cudaDeviceProp &card, const char *stop_file) {
    float *held;
    CHECK(cudaMalloc((void **)&held, 512 << 20));
    for (long launches = 0; access(stop_file, F_OK) != 0; launches++) {
        LAUNCH(compute, card.multiProcessorCount, 256, held, 2000000);
        finish();
        if (launches == 0) puts("working");
    }
}

int main(int count, char **words) {
    const char *mode = count > 1 ? words[1] : "", *rank = getenv("LOCAL_RANK");
    int device = rank ? atoi(rank) : 0;
    cudaDeviceProp card;
    setvbuf(stdout, NULL, _IOLBF, 0);
    CHECK(cudaSetDevice(device));
    CHECK(cudaGetDeviceProperties(&card, device));
    if (!strcmp(mode, "where")) {
        printf("program=%s\n", words[0]);
        where(card);
    } else if (!strcmp(mode, "work") && count > 2) {
        work(card, words[2]);
    } else if (!strcmp(mode, "out-of-memory")) {
        void *memory;  // far more, since some drivers lend a card the host's memory
        CHECK(cudaMalloc(&memory, 64 * card.totalGlobalMem));
    } else if (!strcmp(mode, "illegal-address")) {
        LAUNCH(write_architecture, 1, 1, (int *)256);
        finish();
    } else {
        fputs("usage: probe where | work STOP_FILE | out-of-memory | illegal-address\n", stderr);
        return 2;
    }
    return 0;
}
