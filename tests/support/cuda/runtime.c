/* The CUDA runtime, as far as torch's allocator, streams and copies use it. LD_PRELOAD puts it before NVIDIA's.

   Device memory is host pages, which take no RAM until they are written. Copies and memset work at once.
   A kernel's launch succeeds and computes nothing, so even torch.zeros writes no value. */
#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cards.h"
#include "context.h"

/* This fills the page before each allocation. */
typedef struct { size_t bytes; int card; } Header;

static __thread int current;
static __thread cudaError_t last_error;

static cudaError_t report(int error) { return error ? last_error = error : cudaSuccess; }
#define REQUIRE(check) do { int error = (check); if (error) return report(error); } while (0)
#define IN_CONTEXT REQUIRE(enter_context(current))

static size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

static void *new_handle(void) {
    static uintptr_t last;
    return (void *)__atomic_add_fetch(&last, 64, __ATOMIC_RELAXED);
}

/* Devices and errors */

cudaError_t cudaDriverGetVersion(int *version) { *version = CUDART_VERSION; return cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int *version) { *version = CUDART_VERSION; return cudaSuccess; }
cudaError_t cudaPeekAtLastError(void) { return broken_context() ?: last_error; }
cudaError_t cudaGetDevice(int *device) { REQUIRE(start_cuda()); *device = current; return cudaSuccess; }
cudaError_t cudaGetDeviceCount(int *count) { REQUIRE(start_cuda()); *count = visible_count(); return cudaSuccess; }

cudaError_t cudaGetLastError(void) {
    cudaError_t error = cudaPeekAtLastError();
    last_error = cudaSuccess;
    return error;
}

cudaError_t cudaSetDevice(int device) {
    REQUIRE(check_device(device));
    if (!has_context(device)) REQUIRE(enter_context(device));
    current = device;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *out, int device) {
    REQUIRE(check_device(device));
    *out = (struct cudaDeviceProp){
        .totalGlobalMem = card_total(), .pciBusID = card_of(device), .major = 9, .multiProcessorCount = 64,
        .warpSize = 32, .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048,
        .maxBlocksPerMultiProcessor = 32, .sharedMemPerBlock = 48 * 1024,
        .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {INT32_MAX, 65535, 65535},
    };
    strcpy(out->name, is_mig() ? SLICE_NAME : CARD_NAME);
    card_uuid(card_of(device), (unsigned char *)out->uuid.bytes);
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    *value = 0;
    return report(check_device(device));
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    *can = 0;
    return report(check_device(device) ?: check_device(peer));
}

static int not_supported(void) { return cudaErrorNotSupported; }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *found) {
    *function = dlsym(RTLD_DEFAULT, name) ?: (void *)not_supported;
    if (found) *found = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

/* Memory */

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    IN_CONTEXT;
    *total_bytes = card_total();
    *free_bytes = card_total() - card_used(card_of(current));
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **out, size_t size) {
    IN_CONTEXT;
    Header header = {round_up(size, 2 * MB), card_of(current)};
    if (!card_take(header.card, header.bytes)) return report(cudaErrorMemoryAllocation);
    char *pages = map_pages(getpagesize() + header.bytes);
    if (!pages) {
        card_give_back(header.card, header.bytes);
        return report(cudaErrorMemoryAllocation);
    }
    *(Header *)pages = header;
    *out = pages + getpagesize();
    return cudaSuccess;
}

cudaError_t cudaFree(void *address) {
    REQUIRE(start_cuda() ?: broken_context());
    if (!address) return report(enter_context(current));
    Header *header = (Header *)((char *)address - getpagesize());
    card_give_back(header->card, header->bytes);
    munmap(header, getpagesize() + header->bytes);
    return cudaSuccess;
}

/* `spaces` reads into pinned memory with O_DIRECT, which needs it to start on a page. */
cudaError_t cudaHostAlloc(void **out, size_t size, unsigned flags) {
    IN_CONTEXT;
    return report(posix_memalign(out, getpagesize(), size) ? cudaErrorMemoryAllocation : cudaSuccess);
}

cudaError_t cudaFreeHost(void *address) { free(address); return cudaSuccess; }

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *out, const void *address) {
    *out = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered, .device = current};
    return report(start_cuda());
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    IN_CONTEXT;
    memmove(to, from, size);
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
    return cudaMemcpy(to, from, size, kind);
}

cudaError_t cudaMemset(void *address, int value, size_t size) {
    IN_CONTEXT;
    memset(address, value, size);
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *address, int value, size_t size, cudaStream_t stream) {
    return cudaMemset(address, value, size);
}

/* Streams and events. No work is ever pending, and no graph is ever being captured. */

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0, *greatest = -1;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    IN_CONTEXT;
    *stream = new_handle();
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    IN_CONTEXT;
    *event = new_handle();
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    *status = cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph, const cudaGraphNode_t **nodes,
                                     const cudaGraphEdgeData **edges, size_t *count) {
    return cudaStreamIsCapturing(stream, status);
}

/* These ignore their arguments, so each is another name for one of two functions. */

cudaError_t stand_in_succeed(void) { return cudaSuccess; }
cudaError_t stand_in_use_context(void) { return report(enter_context(current)); }
#define ALIAS(name, target) cudaError_t alias_##name(void) __asm__(#name) __attribute__((alias(#target)));

ALIAS(cudaDeviceSynchronize, stand_in_use_context)
ALIAS(cudaStreamSynchronize, stand_in_use_context)
ALIAS(cudaStreamQuery, stand_in_use_context)
ALIAS(cudaStreamWaitEvent, stand_in_use_context)
ALIAS(cudaEventRecord, stand_in_use_context)
ALIAS(cudaEventRecordWithFlags, stand_in_use_context)
ALIAS(cudaEventQuery, stand_in_use_context)
ALIAS(cudaEventSynchronize, stand_in_use_context)
ALIAS(cudaLaunchKernel, stand_in_use_context)
ALIAS(cudaLaunchKernelExC, stand_in_use_context)
ALIAS(__cudaLaunchKernel, stand_in_use_context)
ALIAS(__cudaGetKernel, stand_in_succeed)
ALIAS(__cudaPushCallConfiguration, stand_in_succeed)
ALIAS(__cudaPopCallConfiguration, stand_in_succeed)
ALIAS(cudaFuncSetAttribute, stand_in_succeed)
ALIAS(cudaEventDestroy, stand_in_succeed)
ALIAS(cudaThreadExchangeStreamCaptureMode, stand_in_succeed)
