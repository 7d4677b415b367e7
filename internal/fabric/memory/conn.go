package memory

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/notify"
)

const depth = 4 // of the send queue and of the receive queue

var errCut = errors.New("connection cut")

// conn behaves as a NIC does: it reads a write's data some time after Post, and
// lands it whether or not the peer is receiving.
type conn struct {
	network  *Network
	device   int
	domain   *fabric.SoftDomain
	counters *fabric.Counters
	peer     *conn

	ctx      context.Context
	stop     context.CancelCauseFunc
	outbox   chan post
	inbox    chan []byte
	progress atomic.Uint64
	silent   atomic.Bool
	wire     sync.WaitGroup
	landing  sync.Mutex // held while one of the peer's writes lands here
}

type post struct {
	writes  []fabric.Write
	message []byte
}

func newConn(network *Network, device int, domain *fabric.SoftDomain, counters *fabric.Counters) *conn {
	c := &conn{network: network, device: device, domain: domain, counters: counters,
		outbox: make(chan post, depth), inbox: make(chan []byte, depth)}
	c.ctx, c.stop = context.WithCancelCause(context.Background())
	return c
}

func join(a, b *conn) {
	a.peer, b.peer = b, a
	a.wire.Go(a.transmit)
	b.wire.Go(b.transmit)
}

func (c *conn) cut(silent bool) {
	if silent {
		c.silent.Store(true)
		c.peer.silent.Store(true)
		return
	}
	c.stop(errCut)
	c.peer.stop(errCut)
}

func (c *conn) Expose([]byte) error { return nil }
func (c *conn) MaxMessage() int     { return fabric.MinMessage }
func (c *conn) Progress() uint64    { return c.progress.Load() }

func (c *conn) Post(writes []fabric.Write, message [][]byte) error {
	p := post{slices.Clone(writes), bytes.Join(message, nil)}
	if len(p.message) > c.MaxMessage() {
		return fmt.Errorf("a message of %d bytes exceeds the limit", len(p.message))
	}
	for i := range p.writes {
		p.writes[i].Data = slices.Clone(p.writes[i].Data)
	}
	if c.ctx.Err() == nil {
		select {
		case c.outbox <- p:
			return nil
		case <-c.ctx.Done():
		}
	}
	return context.Cause(c.ctx)
}

func (c *conn) transmit() {
	for c.ctx.Err() == nil {
		select {
		case p := <-c.outbox:
			c.carry(p)
		case <-c.ctx.Done():
		}
	}
}

func (c *conn) carry(p post) {
	if c.network.Delay != nil && notify.Sleep(c.ctx, c.network.Delay()) != nil {
		return
	}
	size := len(p.message)
	for _, w := range p.writes {
		if c.silent.Load() {
			return
		}
		data := bytes.Join(w.Data, nil)
		if c.network.Tamper != nil {
			c.network.Tamper(data)
		}
		if err := c.peer.land(w, data); err != nil {
			c.stop(err)
			c.peer.stop(err)
			return
		}
		size += len(data)
	}
	if c.silent.Load() {
		return
	}
	c.counters.Sent.Add(uint64(size))
	c.peer.counters.Received.Add(uint64(len(p.message))) // a NIC does not tell of writes
	select {
	case c.peer.inbox <- p.message:
		c.peer.progress.Add(1)
	case <-c.ctx.Done():
	}
}

func (c *conn) land(w fabric.Write, data []byte) error {
	c.landing.Lock()
	defer c.landing.Unlock()
	if c.ctx.Err() != nil {
		return errCut
	}
	return c.domain.Store(w.Key, w.Addr, len(data), func(mem []byte, _ fabric.Access) error {
		copy(mem, data)
		return nil
	})
}

func (c *conn) Receive() ([]byte, error) {
	select {
	case message := <-c.inbox:
		return message, nil
	case <-c.ctx.Done():
		return nil, context.Cause(c.ctx)
	}
}

func (c *conn) Abort() {
	c.landing.Lock()
	c.stop(fabric.ErrAborted)
	c.landing.Unlock()
	if !c.silent.Load() {
		c.peer.stop(errCut)
	}
	c.wire.Wait()
}

func (c *conn) Close() { c.Abort() }
