// Package tcp is the fabric for hosts without RDMA. It carries messages, and no writes.
package tcp

import (
	"bufio"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/descriptor"
	"github.com/qrdma/qrdma-proxy/internal/fabric"
)

const (
	// A record travels behind its length, a u32.
	headerSize = 4
	// maxMessage has room for 256 KiB of pages, which are still in the cache when the next step takes them.
	maxMessage = 260 << 10
	// Up to smallMessage, a copy costs less than to gather, and TLS makes one record of it.
	smallMessage = 16 << 10
	// What is read ahead gets copied, so little is: enough for an acknowledgement.
	readAhead = 512
)

// Conn is a fabric.Conn on a stream socket.
type Conn struct {
	socket   net.Conn // beneath TLS, if there is any
	stream   net.Conn
	records  *fabric.Records
	counters *fabric.Counters
	keepOpen bool

	// These belong to the posting goroutine.
	out              []byte
	buffers, pending net.Buffers

	// These belong to the receiving goroutine.
	reader *bufio.Reader
	in     []byte
}

// New takes over stream.
func New(stream net.Conn, counters *fabric.Counters) *Conn {
	c := &Conn{socket: stream, stream: stream, counters: counters, reader: bufio.NewReaderSize(stream, readAhead)}
	if secure, ok := stream.(*tls.Conn); ok {
		c.socket = secure.NetConn()
	}
	return c
}

// KeepOpen makes Abort and Close stop all traffic without telling the peer. It is
// called before the connection is used, and returns the socket for the caller to close.
func (c *Conn) KeepOpen() net.Conn {
	c.keepOpen = true
	return c.socket
}

// Encrypt implements fabric.Conn.
func (c *Conn) Encrypt(records *fabric.Records) { c.records = records }

// Expose implements fabric.Conn.
func (c *Conn) Expose([]byte) error { return errors.ErrUnsupported }

// MaxMessage implements fabric.Conn.
func (c *Conn) MaxMessage() int { return maxMessage }

// Post implements fabric.Conn.
func (c *Conn) Post(writes []fabric.Write, message [][]byte) error {
	if err := fabric.CheckPost(c, writes, message, false); err != nil {
		return err
	}
	size := fabric.Size(message)
	c.out = append(c.out[:0], make([]byte, headerSize)...)
	if c.records != nil || size <= smallMessage {
		c.out = c.records.Seal(slices.Grow(c.out, size+fabric.RecordOverhead), message)
		size, message = len(c.out)-headerSize, nil
	}
	binary.BigEndian.PutUint32(c.out, uint32(size))
	c.buffers = append(append(c.buffers[:0], c.out), message...)
	c.pending = c.buffers // WriteTo consumes its receiver
	n, err := c.pending.WriteTo(c.stream)
	c.counters.Sent.Add(uint64(n))
	return err
}

// Outgoing implements fabric.Socket. A closed connection has none.
func (c *Conn) Outgoing() (bytes int) {
	descriptor.Use(c.socket, func(fd int) { bytes, _ = unix.IoctlGetInt(fd, unix.SIOCOUTQ) })
	return bytes
}

// Receive implements fabric.Conn.
func (c *Conn) Receive() ([]byte, error) {
	if err := c.read(headerSize); err != nil {
		return nil, err
	}
	size := binary.BigEndian.Uint32(c.in)
	if size > maxMessage+fabric.RecordOverhead {
		return nil, fmt.Errorf("a message of %d bytes exceeds the limit of %d", size, maxMessage)
	}
	if err := c.read(int(size)); err != nil {
		return nil, err
	}
	return c.records.Open(c.in[:0], c.in)
}

func (c *Conn) read(n int) error {
	c.in = slices.Grow(c.in[:0], n)[:n]
	n, err := io.ReadFull(c.reader, c.in)
	c.counters.Received.Add(uint64(n))
	return err
}

// Abort implements fabric.Conn.
func (c *Conn) Abort() {
	if c.keepOpen {
		_ = c.socket.SetDeadline(time.Unix(1, 0))
	} else {
		_ = c.socket.Close() // not the TLS layer's Close, which would wait to say goodbye
	}
}

// Close implements fabric.Conn.
func (c *Conn) Close() { c.Abort() }
