// Stands in for a card on the test bed, whose GPUs run no code (see scripts/testbed/nvml.c). Kernels run once on the CPU.
// The types, the error codes and their messages are still those of the real CUDA runtime.

static const size_t CARD_BYTES = 80ULL << 30;
static int current_card;
static cudaError_t pending_error;

// The index and UUID of the card that CUDA_VISIBLE_DEVICES has at this place, or -1.
static int visible_card(int place, char uuid[96]) {
    char entries[4096], *entry;
    snprintf(entries, sizeof entries, "%s", getenv("CUDA_VISIBLE_DEVICES"));
    for (entry = strtok(entries, ","); entry && place--;) entry = strtok(NULL, ",");
    FILE *cards = fopen("/etc/testbed-gpus", "r");
    // A container has only the cards that it was given, and counts those from 0.
    const char *given = getenv("NVIDIA_VISIBLE_DEVICES");
    int found = -1;
    for (int index = 0, number = 0; entry && found < 0 && fscanf(cards, "%95s%*[^\n]", uuid) == 1; index++) {
        if (given && !strstr(given, uuid)) continue;
        if (*entry == 'G' ? !strcmp(entry, uuid) : atoi(entry) == number++) found = index;
    }
    fclose(cards);
    return found;
}

static cudaError_t count_devices(int *count) {
    char uuid[96];
    for (*count = 0; visible_card(*count, uuid) >= 0;) ++*count;
    return cudaSuccess;
}

static cudaError_t set_device(int device) {
    char uuid[96];
    return (current_card = visible_card(device, uuid)) < 0 ? cudaErrorInvalidDevice : cudaSuccess;
}

static cudaError_t describe(cudaDeviceProp *card, int device) {
    char uuid[96], *digits = uuid + strlen("GPU");
    visible_card(device, uuid);
    for (int i = 0; i < 16; i++, digits += 2) sscanf(digits += *digits == '-', "%2hhx", &card->uuid.bytes[i]);
    card->totalGlobalMem = CARD_BYTES;
    return cudaSuccess;
}

static cudaError_t allocate(void **memory, size_t bytes) {
    if (bytes > CARD_BYTES) return cudaErrorMemoryAllocation;
    *memory = malloc(bytes);
    return cudaSuccess;
}

// Only root can make the simulated driver send an Xid.
template <typename... Others> static bool is_mapped(void *address, Others...) {
    usleep(200000);
    if ((size_t)address >= 4096) return true;
    pending_error = cudaErrorIllegalAddress;
    if (FILE *xids = fopen("/etc/testbed-gpu-state/xids", "a")) {
        fprintf(xids, "%d 31\n", current_card);
        fclose(xids);
    }
    return false;
}

#define KERNEL __host__ __device__
#define LAUNCH(kernel, blocks, threads, ...) (is_mapped(__VA_ARGS__) ? kernel(__VA_ARGS__) : (void)0)
#undef cudaGetDeviceProperties
#define cudaGetDeviceProperties describe
#define cudaGetDeviceCount count_devices
#define cudaSetDevice set_device
#define cudaMalloc allocate
#define cudaMemcpy(to, from, bytes, kind) (memcpy(to, from, bytes), cudaSuccess)
#define cudaGetLastError() cudaSuccess
#define cudaDeviceSynchronize() pending_error
