#include "util.h"

#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

void die(const char *format, ...) {
    va_list args;
    va_start(args, format);
    vfprintf(stderr, format, args);
    va_end(args);
    fputc('\n', stderr);
    exit(1);
}

FILE *open_file(const char *path, const char *mode) {
    FILE *file = fopen(path, mode);
    if (!file) die("Error: Failed to open file '%s': %s", path, strerror(errno));
    return file;
}

void read_file(FILE *file, void *data, size_t bytes, const char *path) {
    if (fread(data, 1, bytes, file) == bytes) return;
    die("Error: %s in '%s'", feof(file) ? "Unexpected end of file" : strerror(errno), path);
}

void write_file(FILE *file, const void *data, size_t bytes, const char *path) {
    if (fwrite(data, 1, bytes, file) != bytes) die("Error: Failed to write '%s': %s", path, strerror(errno));
}

void close_file(FILE *file, const char *path) {
    if (fclose(file) != 0) die("Error: Failed to write '%s': %s", path, strerror(errno));
}

// FNV-1a
uint32_t checksum(const void *data, size_t bytes) {
    uint32_t hash = 2166136261u;
    for (size_t i = 0; i < bytes; i++) hash = (hash ^ ((const uint8_t *)data)[i]) * 16777619u;
    return hash;
}

// SplitMix64, for which a small seed such as a step number is as good as any.
uint64_t random_next(uint64_t *state) {
    uint64_t z = *state += 0x9e3779b97f4a7c15u;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9u;
    z = (z ^ z >> 27) * 0x94d049bb133111ebu;
    return z ^ z >> 31;
}

float random_unit(uint64_t *state) { return (random_next(state) >> 40) / 16777216.0f; }

double now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

void sleep_ms(double ms) {
    if (ms <= 0) return;
    int64_t ns = ms * 1e6;
    nanosleep(&(struct timespec){ns / 1000000000, ns % 1000000000}, NULL);
}
