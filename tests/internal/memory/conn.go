package memory

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/tests/softdomain"
)

const depth = 4 // of the send queue and of the receive queue

var errCut = errors.New("connection cut")

// conn behaves as a NIC does: it reads a write's data some time after Post, and
// lands it whether or not the peer is receiving.
type conn struct {
	network  *Network
	device   int
	domain   *softdomain.Domain
	counters *fabric.Counters
	records  *fabric.Records
	peer     *conn
	delay    func() time.Duration

	ctx    context.Context
	stop   context.CancelCauseFunc
	outbox chan post
	inbox  chan []byte
	silent atomic.Bool
	late   atomic.Int64   // nanoseconds more for the post that is on its way
	wire   sync.WaitGroup // the peer's transmit, which may outlive the peer
	dma    sync.Mutex     // held while memory is read or written at this end
}

type post struct {
	writes  []fabric.Write
	message []byte
}

func newConn(network *Network, device int, domain *softdomain.Domain, counters *fabric.Counters) *conn {
	c := &conn{network: network, device: device, domain: domain, counters: counters,
		outbox: make(chan post, depth), inbox: make(chan []byte, depth)}
	c.ctx, c.stop = context.WithCancelCause(context.Background())
	return c
}

func join(a, b *conn) {
	a.peer, b.peer = b, a
	a.wire.Go(b.transmit)
	b.wire.Go(a.transmit)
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

func (c *conn) Encrypt(records *fabric.Records) { c.records = records }

func (c *conn) Post(writes []fabric.Write, message [][]byte) error {
	if err := fabric.CheckPost(c, writes, message, c.records == nil); err != nil {
		return err
	}
	p := post{slices.Clone(writes), c.records.Seal(nil, message)}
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

// transmit ends with either end of the connection.
func (c *conn) transmit() {
	for c.ctx.Err() == nil && c.peer.ctx.Err() == nil {
		select {
		case p := <-c.outbox:
			c.carry(p)
		case <-c.ctx.Done():
		case <-c.peer.ctx.Done():
		}
	}
}

// carry reads a post's data halfway through its delay, and lands it at the end.
func (c *conn) carry(p post) {
	var delay time.Duration
	if c.delay != nil {
		delay = c.delay()
	}
	pause(c.peer.ctx, delay/2)
	data, ok := c.gather(p.writes)
	if !ok {
		return
	}
	pause(c.peer.ctx, delay/2)
	pause(c.peer.ctx, time.Duration(c.late.Load()))
	for i, w := range p.writes {
		if err := c.peer.land(w, data[i]); err != nil {
			c.fail(err)
			return
		}
	}
	c.counters.Sent.Add(uint64(len(p.message) + fabric.Size(data)))
	c.peer.counters.Received.Add(uint64(len(p.message))) // a NIC does not tell of writes
	select {
	case c.peer.inbox <- p.message:
	case <-c.peer.ctx.Done():
	}
}

func pause(ctx context.Context, d time.Duration) {
	if d > 0 {
		_ = notify.Sleep(ctx, d) // a broken connection shows in the next step
	}
}

func (c *conn) fail(cause error) {
	if c.peer.stop(cause); !c.silent.Load() {
		c.stop(cause)
	}
}

func (c *conn) gather(writes []fabric.Write) (data [][]byte, ok bool) {
	c.dma.Lock()
	defer c.dma.Unlock()
	if c.ctx.Err() != nil || c.silent.Load() {
		return nil, false
	}
	for i, w := range writes {
		if data = append(data, bytes.Join(w.Data, nil)); c.network.Tamper != nil {
			c.network.Tamper(data[i])
		}
	}
	return data, true
}

func (c *conn) land(w fabric.Write, data []byte) error {
	c.dma.Lock()
	defer c.dma.Unlock()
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
		return c.records.Open(nil, message)
	case <-c.ctx.Done():
		return nil, context.Cause(c.ctx)
	}
}

func (c *conn) Abort() {
	c.dma.Lock()
	c.stop(fabric.ErrAborted)
	c.dma.Unlock()
	if !c.silent.Load() {
		c.peer.stop(errCut)
	}
	c.wire.Wait()
}

func (c *conn) Close() { c.Abort() }
