/* NVML, libnvidia-ml.so.1, for the same cards. In MIG mode only a slice tells its memory and its processes. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include "cards.h"

enum { OK = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, TOO_SMALL = 7 };
typedef intptr_t Handle;
typedef struct { unsigned pid; size_t bytes; unsigned instances[2]; } Process;

static Handle handle_of(int card, int of_slice) { return 1 + card + of_slice * MAX_CARDS; }
static int card_in(Handle handle) { return (handle - 1) % MAX_CARDS; }
static int is_slice(Handle handle) { return handle > MAX_CARDS; }
static int is_sealed(Handle handle) { return is_mig() && !is_slice(handle); }

int nvmlInit(void) { return OK; }
int nvmlInit_v2(void) { return OK; }
int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlShutdown(void) { return OK; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { snprintf(out, size, "580.00"); return OK; }
int nvmlSystemGetCudaDriverVersion(int *version) { *version = 13000; return OK; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { return nvmlSystemGetCudaDriverVersion(version); }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = card_count(); return OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *handle) {
    *handle = handle_of(index, 0);
    return index < (unsigned)card_count() ? OK : INVALID_ARGUMENT;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *address, Handle *handle) {
    unsigned bus;
    return sscanf(address, "%*x:%x", &bus) == 1 ? nvmlDeviceGetHandleByIndex_v2(bus, handle) : INVALID_ARGUMENT;
}

int nvmlDeviceGetHandleByUUID(const char *wanted, Handle *handle) {
    char uuid[UUID_TEXT];
    for (int card = 0; card < card_count(); card++)
        for (int of_slice = 0; of_slice <= is_mig(); of_slice++) {
            card_uuid_text(card, of_slice, uuid);
            *handle = handle_of(card, of_slice);
            if (!strcmp(uuid, wanted)) return OK;
        }
    return NOT_FOUND;
}

int nvmlDeviceGetUUID(Handle handle, char *out, unsigned size) {
    if (size < UUID_TEXT) return TOO_SMALL;
    card_uuid_text(card_in(handle), is_slice(handle), out);
    return OK;
}

int nvmlDeviceGetName(Handle handle, char *out, unsigned size) {
    snprintf(out, size, is_slice(handle) ? SLICE_NAME : CARD_NAME);
    return OK;
}

int nvmlDeviceGetCudaComputeCapability(Handle handle, int *major, int *minor) {
    *major = 9, *minor = 0;
    return OK;
}

int nvmlDeviceGetMemoryInfo(Handle handle, size_t total_free_used[3]) {
    if (is_sealed(handle)) return NO_PERMISSION;
    size_t used = card_used(card_in(handle));
    total_free_used[0] = card_total(), total_free_used[1] = card_total() - used, total_free_used[2] = used;
    return OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Handle handle, unsigned *count, Process *out) {
    if (is_sealed(handle)) return NO_PERMISSION;
    CardUser users[MAX_PROCESSES];
    unsigned room = out ? *count : 0;
    *count = card_users(card_in(handle), users);
    if (*count > room) return TOO_SMALL;
    for (unsigned index = 0; index < *count; index++) out[index] = (Process){users[index].pid, users[index].bytes};
    return OK;
}

/* torch's allocator asks this while it writes an out-of-memory message, and a MIG card refuses.

   The torch of a ZeroGPU Space then fails an assertion, but 2.14 only warns. So this raises that assertion itself,
   through c10's own function, and the allocator unwinds from the same call. */
int nvmlDeviceGetComputeRunningProcesses(Handle handle, unsigned *count, CardUser *out) {
    if (is_sealed(handle)) {
        void *c10 = dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD);
        void (*fail)(const char *, const char *, unsigned, const char *, const char *) =
            c10 ? dlsym(c10, "_ZN3c106detail23torchInternalAssertFailEPKcS2_jS2_S2_") : NULL;
        if (fail)
            fail("reportProcessMemoryInfo", "CUDACachingAllocator.cpp", 0,
                 "NVML_SUCCESS == r INTERNAL ASSERT FAILED at \"/pytorch/c10/cuda/CUDACachingAllocator.cpp\":0, "
                 "please report a bug to PyTorch. ", "");
        return NO_PERMISSION;
    }
    CardUser users[MAX_PROCESSES];
    unsigned room = out ? *count : 0;
    *count = card_users(card_in(handle), users);
    if (*count > room) return TOO_SMALL;
    memcpy(out, users, *count * sizeof *users);
    return OK;
}

#define UNSUPPORTED(name) int name(void) { return NOT_SUPPORTED; }
UNSUPPORTED(nvmlDeviceGetGpuFabricInfoV)
UNSUPPORTED(nvmlDeviceGetNvLinkRemoteDeviceType)
UNSUPPORTED(nvmlDeviceGetNvLinkRemotePciInfo_v2)
UNSUPPORTED(nvmlDeviceGetPowerUsage)
UNSUPPORTED(nvmlDeviceGetTemperature)
UNSUPPORTED(nvmlDeviceGetUtilizationRates)
