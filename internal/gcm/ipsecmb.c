//go:build cgo && amd64

#include "ipsecmb.h"

#include <dlfcn.h>
#include <stdio.h>

enum { TAG_SIZE = 16 };

typedef const char *version_fn(void);
typedef void expand_fn(const void *key, void *expanded);
typedef void begin_fn(const void *expanded, void *state, const uint8_t *nonce, const uint8_t *extra, uint64_t extra_size);
typedef void update_fn(const void *expanded, void *state, uint8_t *out, const uint8_t *in, uint64_t size);
typedef void finish_fn(const void *expanded, void *state, uint8_t *tag, uint64_t tag_size);
typedef void whole_fn(const void *expanded, void *state, uint8_t *out, const uint8_t *in, uint64_t size,
	const uint8_t *nonce, const uint8_t *extra, uint64_t extra_size, uint8_t *tag, uint64_t tag_size);

// The library may leave the upper halves of the vector registers in use, which slows SSE code on Intel's CPUs.
static void leave_avx(void) { __asm__ volatile("vzeroupper"); }

static uintptr_t find(void *library, const char *function, const char *variant) {
	char name[64];
	snprintf(name, sizeof name, "aes_gcm_%s_%s", function, variant);
	return (uintptr_t)dlsym(library, name);
}

const char *gcm_load(struct gcm_calls *calls, const char *file, const char *variant) {
	void *library = dlopen(*file ? file : NULL, RTLD_NOW);
	if (!library)
		return NULL;
	*calls = (struct gcm_calls){
		.expand = find(library, "pre_256", variant),
		.begin = find(library, "init_256", variant),
		.update = find(library, "enc_256_update", variant),
		.finish = find(library, "enc_256_finalize", variant),
		.encrypt = find(library, "enc_256", variant),
		.decrypt = find(library, "dec_256", variant),
	};
	version_fn *version = dlsym(library, "imb_get_version_str");
	if (version && calls->expand && calls->begin && calls->update && calls->finish && calls->encrypt && calls->decrypt)
		return version();
	dlclose(library);
	return NULL;
}

void gcm_expand(const struct gcm_calls *calls, const uint8_t *key, uint8_t *expanded) {
	((expand_fn *)calls->expand)(key, expanded);
	leave_avx();
}

void gcm_begin(const struct gcm_calls *calls, const uint8_t *expanded, struct gcm_state *state, const uint8_t *nonce) {
	((begin_fn *)calls->begin)(expanded, state, nonce, NULL, 0);
}

void gcm_update(const struct gcm_calls *calls, const uint8_t *expanded, struct gcm_state *state, uint8_t *out, const uint8_t *in, uint64_t size) {
	((update_fn *)calls->update)(expanded, state, out, in, size);
}

void gcm_finish(const struct gcm_calls *calls, const uint8_t *expanded, struct gcm_state *state, uint8_t *tag) {
	((finish_fn *)calls->finish)(expanded, state, tag, TAG_SIZE);
	leave_avx();
}

void gcm_open(const struct gcm_calls *calls, const uint8_t *expanded, const uint8_t *nonce, uint8_t *out, const uint8_t *in, uint64_t size, uint8_t *tag) {
	struct gcm_state state;
	((whole_fn *)calls->decrypt)(expanded, &state, out, in, size, nonce, NULL, 0, tag, TAG_SIZE);
	leave_avx();
}

void gcm_tags(const struct gcm_calls *calls, const uint8_t *expanded, uint8_t *tags, const uint8_t *data, uint64_t part_size, uint64_t parts) {
	static const uint8_t zero_nonce[16];
	struct gcm_state state;
	for (uint64_t i = 0; i < parts; i++)
		((whole_fn *)calls->encrypt)(expanded, &state, NULL, NULL, 0, zero_nonce, data + i * part_size, part_size, tags + i * TAG_SIZE, TAG_SIZE);
	leave_avx();
}
