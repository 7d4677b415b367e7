package rdmaproto

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
)

// maxControl bounds a control message, in bytes.
const maxControl = 1 << 20

// Message is the body of a request or a notice.
type Message interface {
	// Type is the message's name on the wire.
	Type() string
}

// Envelope is one message in the byte stream of lane 0. A request has Type and
// ID, its reply has the same ID and no Type, and a notice has no ID.
type Envelope struct {
	Type string          `json:"type,omitempty"`
	ID   uint64          `json:"id,omitempty"`
	Body json.RawMessage `json:"body,omitempty"`
}

// Append appends the encoded envelope.
func (e Envelope) Append(b []byte) ([]byte, error) {
	body, err := json.Marshal(e)
	if err != nil {
		return nil, err
	}
	if len(body) > maxControl {
		return nil, errControlSize(uint64(len(body)))
	}
	return append(binary.BigEndian.AppendUint32(b, uint32(len(body))), body...), nil
}

// CutEnvelope decodes the envelope at the start of b, and returns its size. That
// is 0 if b does not hold all of it yet.
func CutEnvelope(b []byte) (e Envelope, size int, err error) {
	if len(b) < 4 {
		return e, 0, nil
	}
	length := binary.BigEndian.Uint32(b)
	if length > maxControl {
		return e, 0, errControlSize(uint64(length))
	}
	if size = 4 + int(length); len(b) < size {
		return e, 0, nil
	}
	if err := json.Unmarshal(b[4:size], &e); err != nil {
		return e, 0, fmt.Errorf("malformed control message: %w", err)
	}
	return e, size, nil
}

func errControlSize(n uint64) error {
	return fmt.Errorf("a control message of %d bytes exceeds the limit of %d", n, maxControl)
}
