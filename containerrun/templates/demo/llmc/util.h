// Small helpers that every part uses.
#pragma once
#include <stdint.h>
#include <stdio.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

// Every llm.c file begins with this.
typedef int32_t Header[256];

_Noreturn void die(const char *format, ...) __attribute__((format(printf, 1, 2)));

// These four end the program on any error.
FILE *open_file(const char *path, const char *mode);
void read_file(FILE *file, void *data, size_t bytes, const char *path);
void write_file(FILE *file, const void *data, size_t bytes, const char *path);
void close_file(FILE *file, const char *path);

uint32_t checksum(const void *data, size_t bytes);
uint64_t random_next(uint64_t *state);
float random_unit(uint64_t *state);  // in [0, 1)
double now_ms(void);
void sleep_ms(double ms);
