/* CUDA's driver, libcuda.so.1, as far as torch and gpu_dash use it. Its error codes are the runtime's. */
#define _GNU_SOURCE
#include <driver_types.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "cards.h"
#include "context.h"

int cuInit(unsigned flags) { return start_cuda(); }
int cuDeviceGetCount(int *count) { *count = visible_count(); return start_cuda(); }
int cuDeviceGet(int *device, int index) { *device = index; return check_device(index); }
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = 0; return check_device(device); }
int cuGetErrorString(int error, const char **text) { *text = "an error in the stand-in driver"; return 0; }
int cuCtxGetCurrent(void **context) { *context = (void *)cuCtxGetCurrent; return 0; }

int cuDeviceGetUuid(unsigned char *uuid, int device) {
    int error = check_device(device);
    if (!error) card_uuid(card_of(device), uuid);
    return error;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    int error = check_device(device);
    *flags = 0, *active = !error && has_context(device);
    return error;
}

/* Virtual memory, which the allocator uses with expandable_segments:True. */

typedef struct { size_t bytes; int card; } Allocation;
/* These are the first fields of CUmemAllocationProp. */
typedef struct { int type, handle_types, location_type, device; } Properties;

int cuMemGetAllocationGranularity(size_t *bytes, const Properties *where, int option) { *bytes = 2 * MB; return 0; }
int cuMemAddressFree(void *address, size_t bytes) { return munmap(address, bytes); }
int cuMemMap(void) { return broken_context(); }
int cuMemSetAccess(void) { return broken_context(); }
int cuMemUnmap(void *address, size_t bytes) { return madvise(address, bytes, MADV_DONTNEED); }

int cuMemAddressReserve(void **address, size_t bytes) {
    return (*address = map_pages(bytes)) ? cudaSuccess : cudaErrorMemoryAllocation;
}

int cuMemCreate(Allocation **out, size_t bytes, const Properties *where) {
    int error = enter_context(where->device);
    if (error) return error;
    if (!card_take(card_of(where->device), bytes)) return cudaErrorMemoryAllocation;
    *out = malloc(sizeof **out);
    **out = (Allocation){bytes, card_of(where->device)};
    return cudaSuccess;
}

int cuMemRelease(Allocation *allocation) {
    card_give_back(allocation->card, allocation->bytes);
    free(allocation);
    return cudaSuccess;
}

/* torch's libcaffe2_nvrtc.so does not load without these. They serve kernels that are compiled at run time. */

#define UNSUPPORTED(name) int name(void) { return cudaErrorNotSupported; }
UNSUPPORTED(cuCtxSetCurrent)
UNSUPPORTED(cuDevicePrimaryCtxRetain)
UNSUPPORTED(cuFuncGetAttribute)
UNSUPPORTED(cuFuncSetAttribute)
UNSUPPORTED(cuFuncSetCacheConfig)
UNSUPPORTED(cuLaunchCooperativeKernel)
UNSUPPORTED(cuLaunchKernel)
UNSUPPORTED(cuLinkAddData_v2)
UNSUPPORTED(cuLinkComplete)
UNSUPPORTED(cuLinkCreate_v2)
UNSUPPORTED(cuModuleGetFunction)
UNSUPPORTED(cuModuleLoad)
UNSUPPORTED(cuModuleLoadData)
UNSUPPORTED(cuModuleLoadDataEx)
UNSUPPORTED(cuModuleUnload)
UNSUPPORTED(cuOccupancyMaxActiveBlocksPerMultiprocessor)
UNSUPPORTED(cuPointerGetAttribute)
UNSUPPORTED(cuTensorMapEncodeTiled)
