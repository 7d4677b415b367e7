package lane

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// path is a model of a link, in virtual time. It has a rate, a round trip and an endless queue.
type path struct {
	mu        sync.Mutex
	rate      float64 // bytes a second towards the peer
	roundTrip time.Duration
	free      time.Time // when all that is queued has left
	carried   int
}

func (p *path) set(rate float64, roundTrip time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.rate, p.roundTrip = rate, roundTrip
}

// look returns how long a new byte would wait, and how many have been posted.
func (p *path) look() (queue time.Duration, carried int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return max(0, time.Until(p.free)), p.carried
}

func (p *path) arrival(size int, forward bool) time.Time {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !forward {
		return time.Now().Add(p.roundTrip / 2)
	}
	p.free = time.Now().Add(max(0, time.Until(p.free)) + time.Duration(float64(size)/p.rate*float64(time.Second)))
	p.carried += size
	return p.free.Add(p.roundTrip / 2)
}

type message struct {
	data []byte
	due  time.Time
}

// conn is one end of a connection over a path.
type conn struct {
	path    *path
	forward bool
	in, out chan message
	life    context.Context
	abort   func()
}

func (p *path) connect(ctx context.Context) (near, far *conn) {
	ctx, abort := context.WithCancel(ctx)
	there, back := make(chan message, 1<<12), make(chan message, 1<<12)
	return &conn{path: p, forward: true, in: back, out: there, life: ctx, abort: abort}, &conn{path: p, in: there, out: back, life: ctx, abort: abort}
}

func (c *conn) Expose([]byte) error     { return nil }
func (c *conn) MaxMessage() int         { return 64 << 10 }
func (c *conn) Encrypt(*fabric.Records) {}
func (c *conn) Abort()                  { c.abort() }
func (c *conn) Close()                  { c.abort() }

func (c *conn) Post(_ []fabric.Write, pieces [][]byte) error {
	data := bytes.Join(pieces, nil)
	c.out <- message{data, c.path.arrival(len(data), c.forward)}
	return c.life.Err()
}

func (c *conn) Receive() ([]byte, error) {
	select {
	case m := <-c.in:
		return m.data, notify.Sleep(c.life, time.Until(m.due))
	case <-c.life.Done():
		return nil, fabric.ErrAborted
	}
}

// slowSink takes so many nanoseconds for each byte of pages.
type slowSink float64

func (slowSink) Count(Tally) error { return nil }

func (s slowSink) Pages(frame *rdmaproto.Frame) error {
	time.Sleep(time.Duration(float64(s) * float64(len(frame.Payload))))
	return nil
}

// unmetered keeps the real CPUs' time out of a test.
func unmetered(maxBandwidth uint64) *Shared {
	shared := NewShared(maxBandwidth)
	shared.Load = nil
	return shared
}

// peer is the far end of a pool.
type peer struct {
	shared *Shared
	sink   PageSink
}

// newPool returns a pool of the link whose lanes run over the path until the test ends.
func newPool(t *testing.T, k *Link, p *path, lanes int, far peer) *Pool {
	pool, inflow := NewPool(k, nil), cmp.Or(far.shared, unmetered(0)).NewInflow()
	var running sync.WaitGroup
	for range lanes {
		ends := [...]*Lane{{Link: k}, {Pages: cmp.Or[PageSink](far.sink, slowSink(0)), Inflow: inflow}}
		there, back := p.connect(t.Context())
		for i, conn := range []*conn{there, back} {
			running.Go(func() {
				_ = ends[i].Run(t.Context(), conn, 0)
				_ = ends[i].Finish()
			})
		}
		pool.Add(ends[0])
	}
	t.Cleanup(func() {
		running.Wait()
		k.Close()
	})
	return pool
}

const maxTestBatch = 256 << 10

var (
	noise = sync.OnceValue(func() []byte {
		data := make([]byte, maxTestBatch)
		_, _ = rand.NewChaCha8([32]byte{}).Read(data)
		return data
	})
	text = sync.OnceValue(func() (data []byte) {
		for len(data) < maxTestBatch {
			data = fmt.Appendf(data, "line %d of a log that says much the same\n", len(data)*len(data))
		}
		return data[:maxTestBatch]
	})
)

// feed sends batches of the data for a time, as a channel does, and returns their bytes.
func feed(t *testing.T, pool *Pool, data []byte, d time.Duration) (sent int) {
	for began := time.Now(); time.Since(began) < d; {
		b, size := NewBatch(), min(pool.link.Plan().Batch, len(data))&^4095
		b.AddPages(0, 0, data[:size])
		if err := pool.Submit(t.Context(), b); err != nil {
			t.Error(err)
			break
		}
		sent += size
	}
	return sent
}
