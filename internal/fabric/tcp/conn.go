// Package tcp is the fabric for hosts without RDMA. The receiver plays the NIC:
// it reads each write from the socket straight into the registered memory.
package tcp

import (
	"crypto/tls"
	"encoding/binary"
	"fmt"
	"net"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
)

// A post travels as a header (u32 writes, u32 message length), a table of writes
// (u32 key, u32 length, u64 address), their data, and the message.
const (
	headerSize = 8
	entrySize  = 16
	maxMessage = 256 << 10
)

// Conn is a fabric.Conn on a stream socket.
type Conn struct {
	socket   net.Conn // beneath TLS, if there is any
	stream   net.Conn
	counters *fabric.Counters
	keepOpen bool

	// These belong to the posting goroutine.
	head             []byte
	buffers, pending net.Buffers

	// These belong to the receiving goroutine.
	in      reader
	table   []byte
	message []byte
}

// New takes over stream. The peer's writes go to domain, which may be nil.
func New(stream net.Conn, domain *fabric.SoftDomain, counters *fabric.Counters) *Conn {
	if domain == nil {
		domain = new(fabric.SoftDomain)
	}
	c := &Conn{socket: stream, stream: stream, counters: counters}
	if secure, ok := stream.(*tls.Conn); ok {
		c.socket = secure.NetConn()
	}
	c.in.init(stream, domain, counters)
	return c
}

// KeepOpen makes Abort and Close stop all traffic without telling the peer. It is
// called before the connection is used, and returns the socket for the caller to close.
func (c *Conn) KeepOpen() net.Conn {
	c.keepOpen = true
	return c.socket
}

// Expose implements fabric.Conn. A socket can send from anywhere.
func (c *Conn) Expose([]byte) error { return nil }

// MaxMessage implements fabric.Conn.
func (c *Conn) MaxMessage() int { return maxMessage }

// Progress implements fabric.Conn.
func (c *Conn) Progress() uint64 { return c.in.received.Load() }

// Storing implements fabric.Storing.
func (c *Conn) Storing() time.Duration { return c.in.storing }

// Post implements fabric.Conn.
func (c *Conn) Post(writes []fabric.Write, message [][]byte) error {
	size := fabric.Size(message)
	if size > maxMessage || len(writes) > fabric.MaxWrites {
		return errTooLarge(uint64(len(writes)), uint64(size))
	}
	c.head = binary.BigEndian.AppendUint32(c.head[:0], uint32(len(writes)))
	c.head = binary.BigEndian.AppendUint32(c.head, uint32(size))
	c.buffers = append(c.buffers[:0], nil)
	for _, w := range writes {
		c.head = binary.BigEndian.AppendUint32(c.head, w.Key)
		c.head = binary.BigEndian.AppendUint32(c.head, uint32(fabric.Size(w.Data)))
		c.head = binary.BigEndian.AppendUint64(c.head, w.Addr)
		c.buffers = append(c.buffers, w.Data...)
	}
	c.buffers[0] = c.head
	c.buffers = append(c.buffers, message...)

	c.pending = c.buffers // WriteTo consumes its receiver
	gatherer, gathers := c.socket.(*Gatherer)
	if gathers {
		gatherer.hold()
	}
	n, err := c.pending.WriteTo(c.stream)
	if gathers && err == nil {
		err = gatherer.release()
	}
	c.counters.Sent.Add(uint64(n))
	return err
}

// Receive implements fabric.Conn.
func (c *Conn) Receive() ([]byte, error) {
	var err error
	if c.table, err = c.in.read(c.table, headerSize); err != nil {
		return nil, err
	}
	writes, size := binary.BigEndian.Uint32(c.table), binary.BigEndian.Uint32(c.table[4:])
	if size > maxMessage || writes > fabric.MaxWrites {
		return nil, errTooLarge(uint64(writes), uint64(size))
	}
	if c.table, err = c.in.read(c.table, int(writes)*entrySize); err != nil {
		return nil, err
	}
	for entry := c.table; len(entry) > 0; entry = entry[entrySize:] {
		key, length, addr := binary.BigEndian.Uint32(entry), binary.BigEndian.Uint32(entry[4:]), binary.BigEndian.Uint64(entry[8:])
		if length > fabric.MaxWrite {
			return nil, fmt.Errorf("a write of %d bytes exceeds the limit of %d", length, fabric.MaxWrite)
		}
		if err := c.in.place(key, addr, int(length)); err != nil {
			return nil, err
		}
	}
	c.message, err = c.in.read(c.message, int(size))
	return c.message, err
}

func errTooLarge(writes, size uint64) error {
	return fmt.Errorf("%d writes and a message of %d bytes exceed the limits of %d and %d", writes, size, fabric.MaxWrites, maxMessage)
}

// Abort implements fabric.Conn.
func (c *Conn) Abort() {
	if c.keepOpen {
		_ = c.socket.SetDeadline(time.Unix(1, 0))
	} else {
		_ = c.socket.Close() // not the TLS layer's Close, which would wait to say goodbye
	}
	c.in.fence()
}

// Close implements fabric.Conn.
func (c *Conn) Close() { c.Abort() }
