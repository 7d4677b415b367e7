package shrink

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

const (
	digestSize = 16
	maxParts   = 8
)

// digests are those of one page's parts, in order.
type digests [maxParts * digestSize]byte

// digester computes GHASH under a secret key, as the tag of AES-GCM over no plaintext.
// Whatever two parts a guest chooses, at most 33 of the 2^128 keys give them one digest.
// The nonce can stay the same because no digest ever leaves this process.
type digester struct {
	gcm   cipher.AEAD
	nonce [12]byte
}

func newDigester() (*digester, error) {
	key := make([]byte, 16)
	rand.Read(key)
	block, err := aes.NewCipher(key)
	if err != nil {
		return nil, err
	}
	gcm, err := cipher.NewGCM(block)
	return &digester{gcm: gcm}, err
}

func (d *digester) digest(into *digests, page []byte) {
	for tags := into[:0]; len(page) > 0; page = page[rdmaproto.PartSize:] {
		tags = d.gcm.Seal(tags, d.nonce[:], nil, page[:rdmaproto.PartSize])
	}
}
