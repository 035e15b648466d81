/* Decides which cards a process sees, and keeps the state of its CUDA contexts. */
#define _GNU_SOURCE
#include "context.h"

#include <driver_types.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cards.h"

#define CONTEXT_BYTES (256 * MB)

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t once = PTHREAD_ONCE_INIT;
static int cards[MAX_CARDS], contexts[MAX_CARDS], count, started_in, sticky_error;

/* Finds the card that an index or the start of a UUID names, or returns -1. */
static int find_card(const char *entry) {
    char *end, uuid[UUID_TEXT];
    long index = strtol(entry, &end, 10);
    if (end != entry && !*end) return index >= 0 && index < card_count() ? index : -1;
    for (int card = 0; card < card_count() && strlen(entry) > strlen("GPU-"); card++)
        for (int of_slice = 0; of_slice <= is_mig(); of_slice++) {
            card_uuid_text(card, of_slice, uuid);
            if (!strncmp(uuid, entry, strlen(entry))) return card;
        }
    return -1;
}

static void read_visible_cards(void) {
    started_in = getpid();
    const char *wanted = getenv("CUDA_VISIBLE_DEVICES");
    if (wanted) {
        char *list = strdup(wanted), *rest = list, *entry;
        while (count < card_count() && (entry = strsep(&rest, ",")) && (cards[count] = find_card(entry)) >= 0)
            count++;
        free(list);
    } else {
        for (; count < card_count(); count++) cards[count] = count;
    }
    if (is_mig() && count) count = 1; /* A process sees one slice. */
}

int start_cuda(void) {
    pthread_once(&once, read_visible_cards);
    if (started_in != getpid()) return cudaErrorInitializationError;
    return count ? cudaSuccess : cudaErrorNoDevice;
}

int check_device(int device) { return start_cuda() ?: device < 0 || device >= count ? cudaErrorInvalidDevice : 0; }

int enter_context(int device) {
    int error = check_device(device) ?: sticky_error;
    if (error) return error;
    pthread_mutex_lock(&mutex);
    if (!contexts[device]) contexts[device] = card_take(cards[device], CONTEXT_BYTES);
    pthread_mutex_unlock(&mutex);
    return contexts[device] ? cudaSuccess : cudaErrorMemoryAllocation;
}

int broken_context(void) { return sticky_error; }
_Bool has_context(int device) { return contexts[device]; }
unsigned visible_count(void) { return count; }
unsigned card_of(int device) { return cards[device]; }

void *map_pages(size_t bytes) {
    void *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return pages == MAP_FAILED ? NULL : pages;
}

/* stand_in.py calls this. All later work fails, as it does after an assertion in a kernel. */
void stand_in_break_context(void) { sticky_error = cudaErrorAssert; }
