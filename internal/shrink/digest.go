package shrink

import (
	"crypto/rand"

	"github.com/qrdma/qrdma-proxy/internal/gcm"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

const (
	digestSize = gcm.TagSize
	maxParts   = 8
)

// digests are those of one page's parts, in order.
type digests [maxParts * digestSize]byte

// digester computes GHASH under a secret key, as the tag of AES-GCM over no plaintext.
// Whatever two parts a guest chooses, at most 33 of the 2^128 keys give them one digest.
// The nonce can stay the same because no digest ever leaves this process.
type digester struct{ key gcm.Key }

func newDigester() digester {
	var key [gcm.KeySize]byte
	rand.Read(key[:])
	return digester{gcm.New(&key)}
}

func (d digester) digest(into *digests, page []byte) { d.key.Tags(into[:0], page, rdmaproto.PartSize) }
