package fabric

import (
	"crypto/hkdf"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/qrdma/qrdma-proxy/internal/gcm"
)

// RecordOverhead is what encryption adds to a message.
const RecordOverhead = gcm.TagSize

// keyLife is how many bytes a key encrypts, which is well below what TLS 1.3 allows AES-GCM.
const keyLife = 64 << 30

// ErrForged is what Receive returns for a message that does not open.
var ErrForged = errors.New("a message was changed on its way; do not trust this link or device until that is explained")

// Records encrypts the messages of one connection, on either fabric. A nil one leaves them in the
// clear. One goroutine may seal while another opens.
//
// A nonce is the number of its message, so one that is dropped, repeated or moved does not open.
// So that none is used twice, no other connection may ever have the same secret and name.
type Records struct{ out, in direction }

// NewRecords returns one end's state. A replay on a later connection is encrypted anew.
func NewRecords(secret []byte, name string, dialled bool) *Records {
	r := &Records{out: direction{secret: secret, name: name + " forth"}, in: direction{secret: secret, name: name + " back"}}
	if !dialled {
		r.out, r.in = r.in, r.out
	}
	return r
}

// direction is the state of one way, which both ends keep alike.
type direction struct {
	secret []byte
	name   string

	key      gcm.Key
	nonce    gcm.Nonce
	messages uint64
	bytes    uint64 // under the present key
}

// next readies the key and the nonce for a record of size bytes.
func (d *direction) next(size int) {
	if d.key == nil || d.bytes >= keyLife {
		key, _ := hkdf.Expand(sha256.New, d.secret, fmt.Sprint(d.name, " ", d.messages), gcm.KeySize) // only a wrong size can fail
		d.key, d.bytes = gcm.New((*[gcm.KeySize]byte)(key)), 0
	}
	binary.BigEndian.PutUint64(d.nonce[4:], d.messages)
	d.messages++
	d.bytes += uint64(size)
}

// Seal appends the record of a message. With encryption, dst never holds its plain text.
func (r *Records) Seal(dst []byte, message [][]byte) []byte {
	if r == nil {
		for _, piece := range message {
			dst = append(dst, piece...)
		}
		return dst
	}
	r.out.next(Size(message) + RecordOverhead)
	return r.out.key.Seal(dst, &r.out.nonce, message)
}

// Open returns the next record's message, which it appends to dst if it has to decrypt it.
// dst is record[:0], or does not overlap it.
func (r *Records) Open(dst, record []byte) ([]byte, error) {
	if r == nil {
		return record, nil
	}
	r.in.next(len(record))
	message, err := r.in.key.Open(dst, &r.in.nonce, record)
	if err != nil {
		return nil, ErrForged
	}
	return message, nil
}
