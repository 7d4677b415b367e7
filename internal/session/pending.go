package session

import (
	"context"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
)

const (
	// MaxHandshakes bounds the connections that have not yet said who they are.
	MaxHandshakes = 512
	// A handshake is large once it has sent more than largeHandshake bytes, which is
	// ample for a hello and a chain of certificates. Few may be, so that all pending
	// greetings together come to 12 MiB at most.
	largeHandshake     = 16 << 10
	maxLargeHandshakes = 16
)

var (
	errCrowdedOut      = fmt.Errorf("more than %d handshakes are pending, and this one was the oldest", MaxHandshakes)
	errLargeCrowdedOut = fmt.Errorf("more than %d large greetings are pending, and this one was the oldest", maxLargeHandshakes)
)

// pending holds the handshakes that are under way. When it is full the oldest gives
// way: turning away the newest would let idle strangers keep every peer out.
type pending struct {
	mu         sync.Mutex // guards the lists, which have the oldest first
	all, large []*caller
}

// caller is an accepted connection. It counts what is read from it during its handshake.
type caller struct {
	net.Conn
	pending *pending
	ctx     context.Context // ends with the handshake
	cancel  context.CancelCauseFunc

	// These belong to the reading goroutine.
	reader   io.Reader // has the byte that was read to tell TLS from plain text, and then the socket
	received int
}

// add begins a handshake, which remove must end.
func (p *pending) add(ctx context.Context, socket net.Conn) *caller {
	c := &caller{Conn: socket, pending: p}
	c.ctx, c.cancel = context.WithCancelCause(ctx)
	p.enlist(&p.all, c, MaxHandshakes, errCrowdedOut)
	return c
}

func (p *pending) enlist(list *[]*caller, c *caller, limit int, crowdedOut error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if c.ctx.Err() != nil { // TLS reads through the caller after the handshake too
		return
	}
	if len(*list) == limit {
		(*list)[0].cancel(crowdedOut)
		*list = slices.Delete(*list, 0, 1)
	}
	*list = append(*list, c)
}

func (p *pending) remove(c *caller) {
	c.cancel(nil)
	p.mu.Lock()
	defer p.mu.Unlock()
	isCaller := func(other *caller) bool { return other == c }
	p.all, p.large = slices.DeleteFunc(p.all, isCaller), slices.DeleteFunc(p.large, isCaller)
}

func (c *caller) Read(p []byte) (int, error) {
	n, err := c.reader.Read(p)
	if c.received <= largeHandshake && c.received+n > largeHandshake {
		c.pending.enlist(&c.pending.large, c, maxLargeHandshakes, errLargeCrowdedOut)
	}
	c.received += n
	return n, err
}
