package fabric

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/qrdma/qrdma-proxy/internal/fabric/numa"
)

const (
	tagSize = 16
	// keyLife is how many bytes a key encrypts, which is well below what TLS 1.3 allows AES-GCM.
	keyLife = 64 << 30
)

// Encrypt returns a connection whose messages are under AES-GCM, and which takes no writes.
//
// A nonce is the number of its message. So that none is used twice, no other connection may
// ever have the same secret and name. A replay on a later one is encrypted anew.
func Encrypt(conn Conn, secret []byte, name string, dialled bool) Conn {
	out, in := direction{secret: secret, name: name + " forth"}, direction{secret: secret, name: name + " back"}
	if !dialled {
		out, in = in, out
	}
	card, _ := conn.(Card)
	return &encrypted{Conn: conn, card: card, out: out, in: in}
}

type encrypted struct {
	Conn
	card    Card // nil if the connection is none
	out, in direction
}

// direction is the state of one way, which both ends keep alike.
type direction struct {
	secret []byte
	name   string

	aead     cipher.AEAD
	messages uint64
	bytes    uint64 // under the present key
	nonce    [12]byte
	buffer   []byte
	message  [1][]byte
}

// next readies the key and the nonce for a message.
func (d *direction) next(size int) error {
	if d.aead == nil || d.bytes >= keyLife {
		key, err := hkdf.Expand(sha256.New, d.secret, fmt.Sprint(d.name, " ", d.messages), 32)
		if err != nil {
			return err
		}
		block, err := aes.NewCipher(key)
		if err != nil {
			return err
		}
		if d.aead, err = cipher.NewGCM(block); err != nil {
			return err
		}
		d.bytes = 0
	}
	binary.BigEndian.PutUint64(d.nonce[4:], d.messages)
	d.messages, d.bytes = d.messages+1, d.bytes+uint64(size)
	return nil
}

func (e *encrypted) Post(writes []Write, message [][]byte) error {
	d, size := &e.out, Size(message)
	if len(writes) > 0 {
		return errors.New("a write cannot be encrypted")
	} else if limit := e.MaxMessage(); size > limit {
		return fmt.Errorf("a message of %d bytes exceeds the limit of %d", size, limit)
	}
	if err := d.next(size + tagSize); err != nil {
		return err
	}
	d.buffer = d.buffer[:0]
	for _, piece := range message {
		d.buffer = append(d.buffer, piece...)
	}
	d.buffer = d.aead.Seal(d.buffer[:0], d.nonce[:], d.buffer, nil)
	d.message[0] = d.buffer
	return e.Conn.Post(nil, d.message[:])
}

// Receive opens a copy, since a late WRITE could change the message once its tag is checked.
func (e *encrypted) Receive() ([]byte, error) {
	d := &e.in
	message, err := e.Conn.Receive()
	if err == nil {
		err = d.next(len(message))
	}
	if err != nil {
		return nil, err
	}
	d.buffer = append(d.buffer[:0], message...)
	if message, err = d.aead.Open(d.buffer[:0], d.nonce[:], d.buffer, nil); err != nil {
		return nil, ErrForged
	}
	return message, nil
}

// Expose keeps the device from the plain text.
func (e *encrypted) Expose([]byte) error { return nil }
func (e *encrypted) MaxMessage() int     { return e.Conn.MaxMessage() - tagSize }

func (e *encrypted) Node() numa.Node {
	if e.card == nil {
		return numa.Anywhere
	}
	return e.card.Node()
}

func (e *encrypted) Widen(size int) {
	if e.card != nil {
		e.card.Widen(size)
	}
}
