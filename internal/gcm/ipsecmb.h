// The calls of intel-ipsec-mb that this package makes. They are found when the program starts,
// so it builds and runs without the library.

#include <stdint.h>

// The library's structures are opaque here. Each size is over twice what releases 1.3 and 2.0 need.
enum { GCM_KEY_SIZE = 4096, GCM_KEY_ALIGNMENT = 64 };

struct gcm_state {
	uint64_t words[32];
};

// gcm_calls has the addresses of one variant's functions.
struct gcm_calls {
	uintptr_t expand, begin, update, finish, encrypt, decrypt;
};

// gcm_load returns the library's version, or NULL if the file or one of the functions is missing.
// An empty name stands for this program.
const char *gcm_load(struct gcm_calls *calls, const char *file, const char *variant);

void gcm_expand(const struct gcm_calls *calls, const uint8_t *key, uint8_t *expanded);

// These three seal a record piece by piece.
void gcm_begin(const struct gcm_calls *calls, const uint8_t *expanded, struct gcm_state *state, const uint8_t *nonce);
void gcm_update(const struct gcm_calls *calls, const uint8_t *expanded, struct gcm_state *state, uint8_t *out, const uint8_t *in, uint64_t size);
void gcm_finish(const struct gcm_calls *calls, const uint8_t *expanded, struct gcm_state *state, uint8_t *tag);

// gcm_open gives the tag that the record should have. The caller compares it.
void gcm_open(const struct gcm_calls *calls, const uint8_t *expanded, const uint8_t *nonce, uint8_t *out, const uint8_t *in, uint64_t size, uint8_t *tag);

void gcm_tags(const struct gcm_calls *calls, const uint8_t *expanded, uint8_t *tags, const uint8_t *data, uint64_t part_size, uint64_t parts);
