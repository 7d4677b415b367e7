// Package fabric is the interface between the protocol and the network. Package
// fabrictest holds its implementations to one behaviour.
package fabric

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/qrdma/qrdma-proxy/internal/fabric/numa"
)

const (
	// MaxWrite bounds the bytes of one Write.
	MaxWrite = 4 << 20
	// MaxWrites bounds the writes of one Post.
	MaxWrites = 4096
	// MinMessage is the message size that every fabric carries at least.
	MinMessage = 8 << 10
)

// Write puts Data, joined, into the peer's memory at Addr, in the region of Key.
type Write struct {
	Key  uint32
	Addr uint64
	Data [][]byte
}

// Conn is a reliable, ordered connection. One goroutine may Post while another
// one Receives.
type Conn interface {
	// Encrypt makes each message a record, and refuses all writes. It comes before any other call.
	Encrypt(*Records)

	// Expose makes buf a place that writes may gather from, until Close. The memory must not be
	// the Go heap's. Only the posting goroutine of a dialling end calls it, as often as it likes.
	Expose(buf []byte) error

	// Post sends the writes and then one message, the join of its pieces, which
	// the peer receives only after the writes have landed. Data in exposed
	// memory must stay unchanged until the peer has answered or Abort has returned.
	// All else is free when Post returns.
	Post(writes []Write, message [][]byte) error

	// Receive returns the next message, which is valid until the next Receive or
	// Close. The peer cannot change it any more.
	Receive() ([]byte, error)

	// MaxMessage is the size of the largest message that Post takes.
	MaxMessage() int

	// Abort breaks the connection and unblocks Post and Receive. Once it has
	// returned, no write of this connection lands here. It is safe at any time.
	Abort()

	// Close aborts, and frees the buffers. No Post or Receive may be under way.
	Close()
}

// Domain is memory that the peers of a set of connections may write to. One
// migration never shares a domain with another.
type Domain interface {
	Limits() Limits
	Register(mem []byte, access Access) (Region, error)

	// Revoke ends all access, for good, in a time that does not depend on how
	// much is registered. It may break the domain's connections. After an
	// error, writes may still land.
	Revoke() error
}

// Access is how a region's pages are reached.
type Access uint8

// The kinds of access.
const (
	Pinned   Access = iota // allocated and locked at registration
	OnDemand               // faulted in as writes arrive
)

// Region is registered memory.
type Region interface {
	Key() uint32
	// Addr is the address by which peers reach the first byte.
	Addr() uint64
	// Prefetch returns once writes to a range would not stall.
	Prefetch(offset, length int) error
	// Close invalidates the key. A later write with it breaks its connection.
	Close() error
}

// ErrAborted is what Post and Receive return after Abort.
var ErrAborted = errors.New("connection closed")

// ErrGone is what Register returns once a domain is revoked or its device removed.
var ErrGone = errors.New("the domain is gone")

// Card is a Conn on a network card.
type Card interface {
	// Node is where the connection's goroutines do best.
	Node() numa.Node
	// Rate is that of the card's port, in bytes a second.
	Rate() uint64
}

// Socket is a Conn that can tell the link's delay from the peer's.
type Socket interface {
	// Outgoing returns how many of the posted bytes the peer's host has yet to acknowledge. It is safe at any time.
	Outgoing() int
}

// CheckPost says why a connection cannot take a post, or returns nil.
func CheckPost(conn Conn, writes []Write, message [][]byte, takesWrites bool) error {
	if len(writes) > 0 && !takesWrites {
		return errors.New("this connection takes no writes")
	} else if size, limit := Size(message), conn.MaxMessage(); size > limit {
		return fmt.Errorf("a message of %d bytes exceeds the limit of %d", size, limit)
	}
	return nil
}

// Counters count what the connections of one migration do.
type Counters struct {
	Sent, Received atomic.Uint64 // bytes
	WorkRequests   atomic.Uint64
	Completions    atomic.Uint64
	CgoCalls       atomic.Uint64
}

// Size returns the joined length of pieces.
func Size(pieces [][]byte) int {
	n := 0
	for _, p := range pieces {
		n += len(p)
	}
	return n
}
