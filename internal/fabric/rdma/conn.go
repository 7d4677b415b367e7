//go:build cgo

package rdma

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/fabric/memlock"
	"github.com/qrdma/qrdma-proxy/internal/fabric/numa"
	"github.com/qrdma/qrdma-proxy/internal/fabric/verbs"
	"github.com/qrdma/qrdma-proxy/internal/notify"
)

const (
	// maxEntries is for both queues together, since devices round a completion queue
	// up to a power of two. At the next one, a process's fourth connection fails on
	// Soft-iWARP, whose library takes the mapping offset 0x90000 for an error.
	maxEntries  = 1024
	maxSegments = 32
	maxChain    = 64 // requests in one call, and between two signalled ones

	// causeTimeout is how long flushed requests wait for the event that says why.
	causeTimeout = 500 * time.Millisecond
)

// conn is one queue pair. A goroutine of its own takes the completions, so that
// credits flow whether or not anybody is in Receive.
type conn struct {
	provider *Provider
	counters *fabric.Counters
	endpoint *verbs.Endpoint
	device   verbs.Device
	node     numa.Node
	pd       *verbs.ProtectionDomain
	queue    *verbs.QueuePair
	capacity verbs.Capacity

	buffers            []byte // the send slots, and then the receive slots
	sendSlot, recvSlot int
	maxMessage         int
	regions            []exposed // the buffers come first

	ctx      context.Context // ends with the connection, and says why
	stop     context.CancelCauseFunc
	inbox    chan received
	reading  verbs.Segment // the slot of the message that Receive returned last
	progress atomic.Uint64
	workers  sync.WaitGroup

	unwatch, release, forget func()
	aborting, freeing        sync.Once

	state notify.Cond // guards posting, regions and the fields below
	chain
	credits     int             // slots that the peer has ready
	used        []verbs.Segment // slots to post again, and to return as credits
	unannounced int             // credits to give that need no posting
	sends       int
	posted      uint64 // requests so far
	completed   uint64
}

type exposed struct {
	*verbs.Region
	size uint64
}

type received struct {
	slot    verbs.Segment
	message []byte
}

func newConn(p *Provider, endpoint *verbs.Endpoint, counters *fabric.Counters) *conn {
	c := &conn{provider: p, endpoint: endpoint, counters: counters, inbox: make(chan received, slots)}
	c.ctx, c.stop = context.WithCancelCause(context.Background())
	return c
}

// createQueues sizes the queues by the device's limits, and posts the receives.
func (c *conn) createQueues(pd *verbs.ProtectionDomain, sendSlot, recvSlot int) error {
	c.pd, c.device, c.sendSlot, c.recvSlot = pd, *c.endpoint.Device(), sendSlot, recvSlot
	c.node = nodeOf(c.device.Name())
	limits, err := c.device.Query()
	if err != nil {
		return err
	}
	depth := min(min(maxEntries, limits.Completions)-slots, limits.Requests)
	if depth < 2*slots {
		return fmt.Errorf("RDMA device %s has queues of only %d entries", c.device.Name(), depth)
	}
	c.capacity = verbs.Capacity{Requests: depth, Receives: slots, Segments: min(maxSegments, limits.Segments), Batch: min(maxChain, depth/4)}
	if c.queue, err = c.endpoint.NewQueuePair(pd, c.capacity); err != nil {
		return err
	}
	if c.unwatch, err = watchDevice(c); err != nil {
		return err
	}
	if c.buffers, err = unix.Mmap(-1, 0, slots*(sendSlot+recvSlot), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON); err != nil {
		return err
	}
	if err := c.register(c.buffers, verbs.LocalWrite); err != nil {
		return err
	}
	var receives []verbs.Segment
	for i := range slots {
		receives = append(receives, c.segment(c.buffers[slots*sendSlot+i*recvSlot:][:recvSlot]))
	}
	return c.queue.Post(receives, nil, nil)
}

func nodeOf(device string) numa.Node {
	candidates := []string{filepath.Join(sysfs, device, "device")}
	for _, link := range interfacesOf(device) {
		candidates = append(candidates, filepath.Join("/sys/class/net", link, "device"))
	}
	return numa.Of(candidates...)
}

func (c *conn) register(mem []byte, access verbs.Access) error {
	c.node.Place(mem)
	region, err := c.pd.Register(mem, access)
	if errors.Is(err, unix.ENOMEM) || errors.Is(err, unix.EPERM) {
		return fmt.Errorf("pin %d KiB of buffers: the locked-memory limit is %d KiB; raise LimitMEMLOCK or ulimit -l: %w",
			len(mem)>>10, memlock.Limit()>>10, err)
	}
	if err == nil {
		c.regions = append(c.regions, exposed{region, uint64(len(mem))})
	}
	return err
}

func (c *conn) start() {
	c.workers.Go(func() {
		err := c.takeCompletions()
		if errors.Is(err, verbs.ErrFlushed) {
			_ = notify.Sleep(c.ctx, causeTimeout)
		}
		c.fail(err)
	})
	c.workers.Go(func() {
		for {
			event, err := c.endpoint.Next()
			if err == nil && event.Type == verbs.Established {
				continue
			}
			if err == nil {
				deliverErrors(c.device) // on iWARP, a disconnect follows them at once
				err = explain(event)
			}
			c.fail(err)
			return
		}
	})
}

// fail ends the connection's use. Abort does the rest.
func (c *conn) fail(cause error) {
	// These come as soon as the event that tells of a removal, or sooner.
	if errors.Is(cause, unix.EIO) || errors.Is(cause, unix.ENODEV) {
		cause = fmt.Errorf("%w, or has failed (%w)", errRemoved, cause)
	}
	c.stop(cause)
}

func (c *conn) Expose(buf []byte) error {
	c.state.Lock()
	defer c.state.Unlock()
	if c.ctx.Err() != nil {
		return context.Cause(c.ctx)
	}
	return c.register(buf, 0)
}

func (c *conn) MaxMessage() int  { return c.maxMessage }
func (c *conn) Progress() uint64 { return c.progress.Load() }

// Node implements fabric.Located.
func (c *conn) Node() numa.Node { return c.node }

func (c *conn) Abort() {
	c.fail(fabric.ErrAborted)
	c.aborting.Do(func() {
		c.endpoint.Interrupt()
		if c.queue == nil {
			return
		}
		c.queue.Interrupt()
		c.workers.Wait()
		if c.unwatch != nil {
			c.unwatch()
		}
		c.state.Lock() // a post that has not seen the end yet holds it
		defer c.state.Unlock()
		c.endpoint.Disconnect()
		c.queue.Close()
	})
}

// freeDevice releases all that the connection has of the device, but not the
// buffers, which the last message may still be read from.
func (c *conn) freeDevice() {
	c.Abort()
	c.freeing.Do(func() {
		for _, r := range c.regions {
			_ = r.Close() // the queue pair is gone, so nothing can use it
		}
		if c.release != nil {
			c.release()
		}
		c.endpoint.Close()
		verbs.EachDevice(func(verbs.Device) {})
	})
}

func (c *conn) Close() {
	c.freeDevice()
	if c.forget != nil {
		c.forget()
	}
	if c.buffers != nil {
		_ = unix.Munmap(c.buffers)
		c.buffers = nil
	}
}
