//go:build cgo && amd64

package gcm

/*
#cgo LDFLAGS: -ldl
#cgo noescape gcm_begin
#cgo nocallback gcm_begin
#cgo noescape gcm_update
#cgo nocallback gcm_update
#cgo noescape gcm_finish
#cgo nocallback gcm_finish
#cgo noescape gcm_open
#cgo nocallback gcm_open
#cgo noescape gcm_tags
#cgo nocallback gcm_tags
#include <stdlib.h>
#include "ipsecmb.h"
*/
import "C"

import (
	"bytes"
	"crypto/fips140"
	"crypto/subtle"
	"errors"
	"fmt"
	"unsafe"

	"github.com/klauspost/cpuid/v2"
)

// files are where the library is looked for. "" is this program, into which scripts/link-flags links it.
var files = []string{"", "libIPSec_MB.so.2", "libIPSec_MB.so.1"}

// variants are the library's forms of the cipher, the fastest first. Its own choice would pass
// over VAES on Zen 3, which lacks instructions that only its other ciphers need.
var variants = []struct {
	name  string
	needs []cpuid.FeatureID
}{
	{"vaes_avx512", []cpuid.FeatureID{cpuid.VAES, cpuid.VPCLMULQDQ, cpuid.AVX512F, cpuid.AVX512DQ, cpuid.AVX512BW, cpuid.AVX512VL}},
	{"vaes_avx2", []cpuid.FeatureID{cpuid.VAES, cpuid.VPCLMULQDQ}},
	{"avx_gen4", nil},
}

func loadIPsecMB() (Library, error) {
	libraries := usable()
	switch {
	case fips140.Enabled() || !hasAVX2():
		return Library{}, errors.ErrUnsupported
	case len(libraries) == 0:
		return Library{}, errors.New("intel-ipsec-mb is neither linked in nor installed")
	case !agreesWithGo(libraries[0]):
		return Library{}, fmt.Errorf("%s gives wrong results", libraries[0].Name)
	}
	return libraries[0], nil
}

func hasAVX2() bool { return cpuid.CPU.Supports(cpuid.AVX2, cpuid.BMI2, cpuid.AESNI, cpuid.CLMUL) }

// usable returns the variants that this host has and can run, the fastest first.
func usable() (libraries []Library) {
	for _, variant := range variants {
		if !hasAVX2() || !cpuid.CPU.Supports(variant.needs...) {
			continue
		}
		for _, file := range files {
			if library, found := load(file, variant.name); found {
				libraries = append(libraries, library)
				break
			}
		}
	}
	return libraries
}

func load(file, variant string) (Library, bool) {
	cFile, cVariant := C.CString(file), C.CString(variant)
	defer C.free(unsafe.Pointer(cFile))
	defer C.free(unsafe.Pointer(cVariant))
	calls := new(C.struct_gcm_calls)
	version := C.gcm_load(calls, cFile, cVariant)
	return Library{
		Name: fmt.Sprintf("intel-ipsec-mb %s (%s)", C.GoString(version), variant),
		New:  func(key *[KeySize]byte) Key { return newMBKey(calls, key) },
	}, version != nil
}

// agreesWithGo guards against a release of the library whose calls differ from those in ipsecmb.h.
func agreesWithGo(library Library) bool {
	const partSize = 512
	key, nonce := &[KeySize]byte{1}, &Nonce{2}
	ours, theirs := library.New(key), Go.New(key)
	text := bytes.Repeat([]byte("8 bytes."), partSize)
	pieces := [][]byte{text[:41], text}
	record := theirs.Seal(nil, nonce, pieces)
	plain, err := ours.Open(nil, nonce, record)
	return err == nil && bytes.Equal(plain, bytes.Join(pieces, nil)) &&
		bytes.Equal(ours.Seal(nil, nonce, pieces), record) &&
		bytes.Equal(ours.Tags(nil, text, partSize), theirs.Tags(nil, text, partSize))
}

type mbKey struct {
	calls    *C.struct_gcm_calls
	expanded *C.uint8_t
	sealing  C.struct_gcm_state
}

func newMBKey(calls *C.struct_gcm_calls, key *[KeySize]byte) Key {
	memory := make([]byte, C.GCM_KEY_SIZE+C.GCM_KEY_ALIGNMENT)
	misalignment := uintptr(unsafe.Pointer(&memory[0])) % C.GCM_KEY_ALIGNMENT
	k := &mbKey{calls: calls, expanded: pointer(memory[C.GCM_KEY_ALIGNMENT-misalignment:])}
	C.gcm_expand(calls, pointer(key[:]), k.expanded)
	return k
}

func pointer(b []byte) *C.uint8_t { return (*C.uint8_t)(unsafe.SliceData(b)) }

func (k *mbKey) Seal(dst []byte, nonce *Nonce, pieces [][]byte) []byte {
	var out []byte
	C.gcm_begin(k.calls, k.expanded, &k.sealing, pointer(nonce[:]))
	for _, piece := range pieces {
		if len(piece) > 0 {
			dst, out = extend(dst, len(piece))
			C.gcm_update(k.calls, k.expanded, &k.sealing, pointer(out), pointer(piece), C.uint64_t(len(piece)))
		}
	}
	dst, out = extend(dst, TagSize)
	C.gcm_finish(k.calls, k.expanded, &k.sealing, pointer(out))
	return dst
}

func (k *mbKey) Open(dst []byte, nonce *Nonce, record []byte) ([]byte, error) {
	size := len(record) - TagSize
	if size < 0 {
		return nil, ErrForged
	}
	var tag [TagSize]byte
	dst, plain := extend(dst, size)
	C.gcm_open(k.calls, k.expanded, pointer(nonce[:]), pointer(plain), pointer(record), C.uint64_t(size), pointer(tag[:]))
	if subtle.ConstantTimeCompare(tag[:], record[size:]) != 1 {
		clear(plain)
		return nil, ErrForged
	}
	return dst, nil
}

func (k *mbKey) Tags(dst, data []byte, partSize int) []byte {
	parts := len(data) / partSize
	dst, tags := extend(dst, parts*TagSize)
	C.gcm_tags(k.calls, k.expanded, pointer(tags), pointer(data), C.uint64_t(partSize), C.uint64_t(parts))
	return dst
}
