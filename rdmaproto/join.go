package rdmaproto

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
)

// Sizes of the parts of a session's identity.
const (
	SessionSize = 8
	SecretSize  = 32

	tokenSize = 16
)

// joinVersion is that of the layout, and does not follow the session's version.
const joinVersion = 1

// Join asks for a connection to become a lane of a session. Encoded, it fits
// rdma_cm's private data.
type Join struct {
	Lane uint16
	// Attempt grows with each Join of the lane. The destination takes each value
	// once at most, so a token that was overheard is worthless.
	Attempt uint32
	Session [SessionSize]byte
	token   [tokenSize]byte
}

// joinLayout is a Join as it travels.
type joinLayout struct {
	Magic   [4]byte
	Version uint16
	Lane    uint16
	Attempt uint32
	Session [SessionSize]byte
	Token   [tokenSize]byte
}

// Sign encodes j with the token that secret gives it.
func (j Join) Sign(secret []byte) []byte {
	b, _ := binary.Append(nil, binary.BigEndian, joinLayout{
		Magic: [4]byte([]byte(Magic)), Version: joinVersion, Lane: j.Lane, Attempt: j.Attempt, Session: j.Session,
	})
	signed := len(b) - tokenSize
	mac := hmac.New(sha256.New, secret)
	mac.Write(b[:signed])
	copy(b[signed:], mac.Sum(nil))
	return b
}

// SignedBy says whether a parsed Join carries the token that secret gives it.
func (j Join) SignedBy(secret []byte) bool {
	want := j.Sign(secret)
	return hmac.Equal(j.token[:], want[len(want)-tokenSize:])
}

// ParseJoin decodes a Join, and ignores the padding behind it.
func ParseJoin(b []byte) (Join, error) {
	var l joinLayout
	if _, err := binary.Decode(b, binary.BigEndian, &l); err != nil || string(l.Magic[:]) != Magic {
		return Join{}, ErrNotProxy
	}
	if l.Version != joinVersion {
		return Join{}, fmt.Errorf("a join of version %d is not supported", l.Version)
	}
	return Join{l.Lane, l.Attempt, l.Session, l.Token}, nil
}
