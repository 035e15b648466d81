/* A stand-in for NVIDIA's driver library: three unequal cards, of which the last forbids reading its
   memory, and one MIG slice. The real Python binding drives it. */
#include <stdio.h>
#include <string.h>

enum { OK = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6 };
typedef struct { const char *uuid, *name; unsigned long long total_mb, used_mb; } Card;

static Card cards[] = {
    {"GPU-aaaa-1111", "Small", 8192, 1024},
    {"GPU-bbbb-2222", "Large", 49152, 2048},
    {"GPU-bbcc-3333", "Sealed", 0, 0},
    {"MIG-dddd-4444", "Slice", 10240, 0},
};

int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return OK; }
int nvmlDeviceGetUUID(Card *card, char *out, unsigned size) { snprintf(out, size, "%s", card->uuid); return OK; }
int nvmlDeviceGetName(Card *card, char *out, unsigned size) { snprintf(out, size, "%s", card->name); return OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Card **card) {
    if (index >= 3) return INVALID_ARGUMENT;
    *card = &cards[index];
    return OK;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Card **card) {
    for (*card = cards; *card < cards + 4; ++*card)
        if (!strcmp((*card)->uuid, uuid)) return OK;
    return NOT_FOUND;
}

int nvmlDeviceGetMemoryInfo(Card *card, unsigned long long total_free_used[3]) {
    if (!card->total_mb) return NO_PERMISSION;
    total_free_used[0] = card->total_mb << 20;
    total_free_used[1] = (card->total_mb - card->used_mb) << 20;
    total_free_used[2] = card->used_mb << 20;
    return OK;
}

/* Only the first card has every sensor. */
int nvmlDeviceGetUtilizationRates(Card *card, unsigned gpu_memory[2]) {
    gpu_memory[0] = 37;
    return card == cards ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetPowerUsage(Card *card, unsigned *milliwatts) {
    *milliwatts = 71500;
    return card == cards ? OK : NO_PERMISSION;
}

int nvmlDeviceGetTemperature(Card *card, unsigned sensor, unsigned *celsius) {
    *celsius = 54;
    return card <= cards + 1 ? OK : NOT_SUPPORTED;
}
