/* This process's view of the cards. Every function that returns int returns a CUDA error code. */
#include <stddef.h>

/* Reads CUDA_VISIBLE_DEVICES, the first time. As in CUDA, it fails in a child that was forked after that. */
int start_cuda(void);
int check_device(int device);
/* Makes the device's context, the first time, and fails if the context is broken. */
int enter_context(int device);
int broken_context(void);

_Bool has_context(int device);
unsigned visible_count(void);
unsigned card_of(int device);
/* Maps pages that take no RAM until they are written. Returns NULL if it cannot. */
void *map_pages(size_t bytes);
