// Package gcm is AES-256-GCM at the speed of the CPU's vector instructions.
//
// It calls intel-ipsec-mb where that is linked into the program or installed, and Go's own
// cipher elsewhere. Both give the same bytes.
package gcm

import (
	"crypto/aes"
	"crypto/cipher"
	"errors"
	"slices"
	"sync"
)

// The sizes of the cipher's parts, in bytes.
const (
	KeySize   = 32
	NonceSize = 12
	TagSize   = 16
)

// Nonce must never be used twice with one key for records that anybody else can see.
type Nonce [NonceSize]byte

// ErrForged means that a record does not match its tag.
var ErrForged = errors.New("its tag does not match")

// Key is an expanded key. Seal may be called by one goroutine at a time, and the rest by any number.
type Key interface {
	// Seal appends the pieces, joined and encrypted, and their tag. dst must not overlap a piece.
	Seal(dst []byte, nonce *Nonce, pieces [][]byte) []byte
	// Open appends a record's plain text. dst is record[:0], or does not overlap it.
	Open(dst []byte, nonce *Nonce, record []byte) ([]byte, error)
	// Tags appends a tag for each part of data, whose length is a multiple of partSize.
	// A tag is that of an empty record with the part as its additional data, under the zero nonce.
	Tags(dst, data []byte, partSize int) []byte
}

// Library is an implementation of the cipher.
type Library struct {
	Name string
	New  func(*[KeySize]byte) Key
	// Why says why a faster library is not in use. It is nil if there is none for this CPU.
	Why error
}

// Go is the cipher of Go's standard library.
var Go = Library{Name: "Go", New: newGoKey}

// Fastest returns the library to use on this host.
var Fastest = sync.OnceValue(func() Library {
	library, err := loadIPsecMB()
	if err != nil {
		library = Go
	}
	if !errors.Is(err, errors.ErrUnsupported) {
		library.Why = err
	}
	return library
})

// New expands a key for the fastest library.
func New(key *[KeySize]byte) Key { return Fastest().New(key) }

// extend returns b with n more bytes, and those bytes.
func extend(b []byte, n int) (all, added []byte) {
	all = slices.Grow(b, n)[:len(b)+n]
	return all, all[len(b):]
}

type goKey struct {
	aead cipher.AEAD
	// joined holds the plain text, since Go's cipher takes it in one piece.
	joined []byte
}

func newGoKey(key *[KeySize]byte) Key {
	block, _ := aes.NewCipher(key[:]) // only a wrong size can fail
	aead, err := cipher.NewGCM(block)
	if err != nil {
		panic(err) // GODEBUG=fips140=only forbids nonces that the caller chooses
	}
	return &goKey{aead: aead}
}

func (k *goKey) Seal(dst []byte, nonce *Nonce, pieces [][]byte) []byte {
	k.joined = k.joined[:0]
	for _, piece := range pieces {
		k.joined = append(k.joined, piece...)
	}
	return k.aead.Seal(dst, nonce[:], k.joined, nil)
}

func (k *goKey) Open(dst []byte, nonce *Nonce, record []byte) ([]byte, error) {
	dst, err := k.aead.Open(dst, nonce[:], record, nil)
	if err != nil {
		return nil, ErrForged
	}
	return dst, nil
}

var zeroNonce Nonce

func (k *goKey) Tags(dst, data []byte, partSize int) []byte {
	for part := range slices.Chunk(data, partSize) {
		dst = k.aead.Seal(dst, zeroNonce[:], nil, part)
	}
	return dst
}
