package simulation

// This is a source, written from rdmaproto's documentation.
// It uses none of the
// product's codecs, so it stays what it is when they change.

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"net"
	"sync"
)

const (
	opBytes = 1 + iota
	opEOF
	_ // written, which needs RDMA
	opStaged
	opZero
	opDelta

	flagChecksum = 2
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

type object = map[string]any

type (
	frameHeader struct {
		Flags, Free uint8
		Ops         uint16
		Checksum    uint32
		Seq, Ack    uint64
	}
	operation struct {
		Kind, Free uint8
		Block      uint16
		Length     uint32
		Offset     uint64
	}
)

func encode(fields ...any) (b []byte) {
	for _, field := range fields {
		b, _ = binary.Append(b, binary.BigEndian, field)
	}
	return b
}

func decode(r io.Reader, field any) error { return binary.Read(r, binary.BigEndian, field) }

func encodeJSON(value object) []byte {
	body, _ := json.Marshal(value)
	return encode(uint32(len(body)), body)
}

func decodeJSON(r io.Reader) (value object, err error) {
	var length uint32
	if err := decode(r, &length); err != nil {
		return nil, err
	}
	body := make([]byte, length)
	if _, err := io.ReadFull(r, body); err != nil {
		return nil, err
	}
	return value, json.Unmarshal(body, &value)
}

func sendGreeting(conn net.Conn, greeting object) error {
	_, err := conn.Write(append([]byte("QRDM"), encodeJSON(greeting)...))
	return err
}

func readGreeting(conn net.Conn) (object, error) {
	var magic [4]byte
	if err := decode(conn, &magic); err != nil || string(magic[:]) != "QRDM" {
		return nil, fmt.Errorf("the greeting begins with %q: %w", magic, err)
	}
	return decodeJSON(conn)
}

func joinToken(session, secret []byte, lane uint16, attempt uint32) []byte {
	signed := encode([]byte("QRDM"), uint16(1), lane, attempt, session)
	mac := hmac.New(sha256.New, secret)
	mac.Write(signed)
	return mac.Sum(signed)[:len(signed)+16]
}

// peerLane is a lane on its only connection.
type peerLane struct {
	conn net.Conn
	free uint8 // what goes into the bits that are free
	// incoming is the lane's byte stream, and arrived its other end.
	incoming, arrived *end
	ended             chan struct{}
	err               error // why, once ended is closed

	changed             *sync.Cond // guards the fields below, and posting
	seq, acked, applied uint64
	written, read       uint64
}

func newPeerLane(conn net.Conn, free uint8) *peerLane {
	l := &peerLane{conn: conn, free: free, ended: make(chan struct{}), changed: sync.NewCond(new(sync.Mutex))}
	l.arrived, l.incoming = newPipe(shape{buffer: 4 << 20}, shape{})
	go func() {
		defer close(l.ended)
		defer l.arrived.Close()
		for l.err == nil {
			l.err = l.receive()
		}
		l.changed.L.Lock()
		defer l.changed.L.Unlock()
		l.acked = 1<<64 - 1
		l.changed.Broadcast()
	}()
	return l
}

func (l *peerLane) close() {
	_ = l.conn.Close()
	<-l.ended
}

// send posts one operation as a batch. The data of a zero range gives its length.
func (l *peerLane) send(op operation, data []byte) error {
	l.changed.L.Lock()
	defer l.changed.L.Unlock()
	l.seq++
	header := frameHeader{Flags: l.free << 2, Free: l.free, Ops: 1, Seq: l.seq, Ack: l.applied}
	op.Length, op.Free = uint32(len(data)), l.free
	var payload []byte
	switch op.Kind {
	case opBytes, opEOF:
		op.Offset, l.written, payload = l.written, l.written+uint64(len(data)), data
	case opStaged, opDelta:
		payload = data
	}
	if op.Kind == opStaged {
		header.Flags, header.Checksum = header.Flags|flagChecksum, crc32.Checksum(data, castagnoli)
	}
	return l.post(encode(header, op, payload))
}

func (l *peerLane) post(message []byte) error {
	_, err := l.conn.Write(encode(uint32(len(message)), message))
	return err
}

// drain returns when all is acknowledged, or the connection has ended.
func (l *peerLane) drain() {
	l.changed.L.Lock()
	defer l.changed.L.Unlock()
	for l.acked < l.seq {
		l.changed.Wait()
	}
}

func (l *peerLane) receive() error {
	var size uint32
	if err := decode(l.conn, &size); err != nil {
		return err
	}
	var header frameHeader
	message := &io.LimitedReader{R: l.conn, N: int64(size)}
	err := decode(message, &header)
	ops := make([]operation, header.Ops)
	if err = errors.Join(err, decode(message, ops)); err != nil {
		return err
	}
	for _, op := range ops {
		if err := l.apply(op, message); err != nil {
			return err
		}
	}
	if message.N > 0 {
		return fmt.Errorf("a frame has %d bytes to spare", message.N)
	}
	l.changed.L.Lock()
	defer l.changed.L.Unlock()
	l.applied, l.acked = max(l.applied, header.Seq), max(l.acked, header.Ack)
	if l.changed.Broadcast(); header.Seq != 0 {
		_ = l.post(encode(frameHeader{Ack: l.applied})) // the next read tells of a failure
	}
	return nil
}

func (l *peerLane) apply(op operation, payload io.Reader) error {
	if op.Offset != l.read {
		return fmt.Errorf("%+v is out of place", op)
	}
	switch op.Kind {
	case opBytes:
		l.read += uint64(op.Length)
		_, err := io.CopyN(l.arrived, payload, int64(op.Length))
		return err
	case opEOF:
		return l.arrived.CloseWrite()
	}
	return fmt.Errorf("%+v is not for a source", op)
}
