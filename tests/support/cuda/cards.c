/* Counts each card's memory across processes, in a file that they all map.

   A process owns one row of the file, and holds a lock on that row's byte. The kernel drops the lock when the
   process dies, so the memory of a killed worker comes back as it does on a card. */
#define _GNU_SOURCE
#include "cards.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct { unsigned pid; size_t bytes[MAX_CARDS]; } Row;
enum { TABLE_LOCK = MAX_PROCESSES, TABLE_BYTES = MAX_PROCESSES * sizeof(Row) };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static Row *rows;
static int file = -1, own_row = -1;

static void fail(const char *what) {
    fprintf(stderr, "The stand-in CUDA runtime cannot %s: %s\n", what, strerror(errno));
    abort();
}

static long setting(const char *name) { return getenv(name) ? atol(getenv(name)) : 0; }
int card_count(void) { return setting("STAND_IN_CUDA_CARDS"); }
int is_mig(void) { return setting("STAND_IN_CUDA_MIG"); }
size_t card_total(void) { return setting("STAND_IN_CUDA_MB") * MB; }

void card_uuid(int card, unsigned char out[UUID_BYTES]) { memset(out, 0x11 * (card + 1), UUID_BYTES); }

void card_uuid_text(int card, int of_slice, char out[UUID_TEXT]) {
    strcpy(out, of_slice ? "MIG-xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx" : "GPU-xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx");
    for (; *out; out++)
        if (*out == 'x') *out = of_slice ? 'a' + card : '1' + card;
}

static int lock_byte(int command, short type, int byte) {
    struct flock lock = {.l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
    while (fcntl(file, command, &lock))
        if (errno != EINTR) fail("lock its file");
    return lock.l_type;
}

static int is_live(int row) {
    if (row != own_row && rows[row].pid && lock_byte(F_GETLK, F_WRLCK, row) == F_UNLCK) rows[row] = (Row){0};
    return rows[row].pid != 0;
}

static void lock_table(void) {
    pthread_mutex_lock(&mutex);
    if (file < 0) {
        const char *path = getenv("STAND_IN_CUDA_FILE");
        file = open(path ? path : "", O_RDWR | O_CREAT | O_CLOEXEC, 0600);
        if (file < 0 || ftruncate(file, TABLE_BYTES)) fail("open STAND_IN_CUDA_FILE");
        rows = mmap(NULL, TABLE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        if (rows == MAP_FAILED) fail("map its file");
    }
    lock_byte(F_SETLKW, F_WRLCK, TABLE_LOCK);
}

static void unlock_table(void) {
    lock_byte(F_SETLK, F_UNLCK, TABLE_LOCK);
    pthread_mutex_unlock(&mutex);
}

/* A child opens the file again, because it may close the descriptors that it inherited. */
static void forget_in_child(void) {
    if (file >= 0) close(file);
    file = own_row = -1;
    pthread_mutex_init(&mutex, NULL);
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, forget_in_child); }

static void claim_row(void) {
    int row = 0;
    while (row < MAX_PROCESSES && is_live(row)) row++;
    if (row == MAX_PROCESSES) errno = EUSERS, fail("count one more process");
    lock_byte(F_SETLK, F_WRLCK, row);
    rows[own_row = row].pid = getpid();
}

static size_t sum_rows(int card) {
    size_t used = 0;
    for (int row = 0; row < MAX_PROCESSES; row++)
        if (is_live(row)) used += rows[row].bytes[card];
    return used;
}

size_t card_used(int card) {
    lock_table();
    size_t used = sum_rows(card);
    unlock_table();
    return used;
}

int card_users(int card, CardUser out[MAX_PROCESSES]) {
    int count = 0;
    lock_table();
    for (int row = 0; row < MAX_PROCESSES; row++)
        if (is_live(row) && rows[row].bytes[card]) out[count++] = (CardUser){rows[row].pid, rows[row].bytes[card]};
    unlock_table();
    return count;
}

int card_take(int card, size_t bytes) {
    lock_table();
    if (own_row < 0) claim_row();
    int fits = bytes <= card_total() - sum_rows(card);
    if (fits) rows[own_row].bytes[card] += bytes;
    unlock_table();
    return fits;
}

void card_give_back(int card, size_t bytes) {
    lock_table();
    rows[own_row].bytes[card] -= bytes;
    unlock_table();
}
