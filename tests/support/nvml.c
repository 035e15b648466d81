/* A stand-in for NVIDIA's driver libraries, which the real Python binding drives. It reads its cards from the
   file that STAND_IN_CARDS names, at every query, so a test can change them. machine.py writes that file. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, TOO_SMALL = 7,
       NO_DRIVER = 9, LOST = 15 };
typedef unsigned long long Size;
typedef struct { char uuid[64], name[64]; Size total_mb, used_mb, process_mb; int major, sensors, lost, pid; } Card;
typedef struct { unsigned pid; Size bytes; unsigned instances[2]; } Process;

/* A handle is a card's line in the file, from 1. */
static int load(intptr_t handle, Card *c) {
    FILE *file = fopen(getenv("STAND_IN_CARDS"), "r");
    if (!file) return NO_DRIVER;
    while (handle && fscanf(file, "%63s %63s %llu %llu %d %d %d %d %llu", c->uuid, c->name, &c->total_mb,
                            &c->used_mb, &c->major, &c->sensors, &c->lost, &c->pid, &c->process_mb) == 9)
        handle--;
    fclose(file);
    return handle ? NOT_FOUND : c->lost ? LOST : OK;
}
#define CARD Card card; int status = load(handle, &card); if (status) return status

static unsigned whole_cards(void) {
    Card card;
    unsigned count = 0;
    for (int status; (status = load(count + 1, &card)) == OK || status == LOST; count++)
        if (card.uuid[0] == 'M') break;
    return count;
}

int nvmlInitWithFlags(unsigned flags) { Card card; return load(1, &card) == NO_DRIVER ? NO_DRIVER : OK; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { snprintf(out, size, "570.86"); return OK; }
int nvmlSystemGetCudaDriverVersion(int *version) { *version = 12080; return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = whole_cards(); return OK; }
int nvmlDeviceGetUUID(intptr_t handle, char *out, unsigned size) { CARD; strcpy(out, card.uuid); return OK; }
int nvmlDeviceGetName(intptr_t handle, char *out, unsigned size) { CARD; strcpy(out, card.name); return OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, intptr_t *handle) {
    *handle = index + 1;
    return index < whole_cards() ? OK : INVALID_ARGUMENT;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, intptr_t *handle) {
    Card card;
    for (*handle = 1; load(*handle, &card) == OK; ++*handle)
        if (!strcmp(card.uuid, uuid)) return OK;
    return NOT_FOUND;
}

int nvmlDeviceGetMemoryInfo(intptr_t handle, Size total_free_used[3]) {
    CARD;
    total_free_used[0] = card.total_mb << 20;
    total_free_used[1] = (card.total_mb - card.used_mb) << 20;
    total_free_used[2] = card.used_mb << 20;
    return card.total_mb ? OK : NO_PERMISSION;
}

int nvmlDeviceGetCudaComputeCapability(intptr_t handle, int *major, int *minor) {
    CARD;
    *major = card.major, *minor = 5;
    return card.major ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetComputeRunningProcesses_v3(intptr_t handle, unsigned *count, Process *processes) {
    CARD;
    if (!card.total_mb) return NO_PERMISSION;
    *count = card.pid != 0;
    if (card.pid && !processes) return TOO_SMALL;
    if (card.pid) *processes = (Process){card.pid, card.process_mb << 20};
    return OK;
}

int nvmlDeviceGetUtilizationRates(intptr_t handle, unsigned gpu_memory[2]) {
    CARD;
    gpu_memory[0] = 37;
    return card.sensors > 1 ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetPowerUsage(intptr_t handle, unsigned *milliwatts) {
    CARD;
    *milliwatts = 71500;
    return card.sensors > 1 ? OK : NO_PERMISSION;
}

int nvmlDeviceGetTemperature(intptr_t handle, unsigned sensor, unsigned *celsius) {
    CARD;
    *celsius = 54;
    return card.sensors ? OK : NOT_SUPPORTED;
}

/* CUDA's driver, which numbers the cards the other way round. It knows only those with a whole UUID. */
int cuInit(unsigned flags) { Card card; return load(1, &card) || strlen(card.uuid) != 40; }
int cuDeviceGetCount(unsigned *count) { *count = whole_cards(); return OK; }
int cuDeviceGet(int *device, int index) { *device = whole_cards() - index; return OK; }

int cuDeviceGetUuid(unsigned char *out, int handle) {
    CARD;
    for (char *digit = card.uuid + 4; *digit; digit += 2) {
        digit += *digit == '-';
        sscanf(digit, "%2hhx", out++);
    }
    return OK;
}
