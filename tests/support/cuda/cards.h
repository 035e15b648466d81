/* The cards that the stand-in's runtime, driver and NVML share. launch.py sets the variables that describe them. */
#include <stddef.h>

enum { MAX_CARDS = 6, MAX_PROCESSES = 256, UUID_BYTES = 16, UUID_TEXT = 41 };
#define MB ((size_t)1 << 20)
#define CARD_NAME "Stand-in card"
#define SLICE_NAME "Stand-in card MIG"

typedef struct { unsigned pid; size_t bytes; } CardUser;

int card_count(void);
/* In MIG mode each card has one slice, and every size here is the slice's. */
int is_mig(void);
size_t card_total(void);
void card_uuid(int card, unsigned char out[UUID_BYTES]);
void card_uuid_text(int card, int of_slice, char out[UUID_TEXT]);

/* These count the memory of every live process of one launch. */
size_t card_used(int card);
int card_users(int card, CardUser out[MAX_PROCESSES]);
/* Takes memory for this process, and returns 0 if the card has no room. */
int card_take(int card, size_t bytes);
void card_give_back(int card, size_t bytes);
