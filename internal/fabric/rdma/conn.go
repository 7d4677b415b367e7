package rdma

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/fabric/numa"
	"github.com/qrdma/qrdma-proxy/internal/fabric/verbs"
	"github.com/qrdma/qrdma-proxy/internal/notify"
)

const (
	// maxEntries is for both queues together, since devices round a completion queue
	// up to a power of two. At the next one, a process's fourth connection fails on
	// Soft-iWARP, whose library takes the mapping offset 0x90000 for an error.
	maxEntries = 1024
	// A NIC pins its queues, at up to 1 KiB for a request with the most segments.
	tightEntries, acceptorsRequests = 128, 64
	maxSegments                     = 32
	maxChain                        = 64 // requests in one call, and between two signalled ones

	// causeTimeout is how long flushed requests wait for the event that says why.
	causeTimeout = 500 * time.Millisecond
	// fenceTimeout is how long a flush may take before the queues are destroyed instead. On iWARP,
	// irdma may flush only after a timer of 100 ms.
	fenceTimeout = 500 * time.Millisecond
)

// conn is one queue pair. A goroutine of its own takes the completions, so that
// credits flow whether or not anybody is in Receive.
type conn struct {
	fabric.Options
	provider *Provider
	endpoint verbs.Endpoint
	// The accepting end has a domain, and the dialling end exposures.
	domain    *domain
	exposures *exposures
	device    verbs.Device
	port      verbs.Port
	limits    verbs.Attributes
	pd        verbs.ProtectionDomain
	queue     verbs.QueuePair
	capacity  verbs.Capacity

	out, in    slots
	marker     verbs.Segment // a receive that no message is meant for
	maxMessage int
	records    *fabric.Records
	buffers    []byte // all slots
	registered verbs.Region

	ctx     context.Context // ends with the connection, and says why
	stop    context.CancelCauseFunc
	inbox   chan received
	reading received // what Receive has returned last
	plain   []byte   // the same, opened
	workers sync.WaitGroup

	connected, destroyed bool
	removed              atomic.Bool
	aborting, freeing    sync.Once

	state     notify.Cond    // guards posting and the fields below
	reachable []verbs.Region // the slots, and what is exposed
	chain
	credits     int             // slots that the peer has ready
	used        []verbs.Segment // slots to post again, and to return as credits
	unannounced int             // credits to give that need no posting
	sends       int
	posted      uint64 // requests so far
	completed   uint64
}

// slots are the buffers of one direction's SENDs.
type slots struct {
	count, size int
	mem         []byte
}

// slotsFor returns slots that each begin on a cache line.
func slotsFor(count, maxMessage int) slots {
	const cacheLine = 64 // more than a header and a tag
	return slots{count: count, size: maxMessage + cacheLine}
}

func (s slots) at(i int) []byte { return s.mem[i%s.count*s.size:][:s.size] }

func newConn(p *Provider, endpoint verbs.Endpoint, options fabric.Options) *conn {
	c := &conn{Options: options, provider: p, endpoint: endpoint}
	c.ctx, c.stop = context.WithCancelCause(context.Background())
	return c
}

// createQueues sizes the queues by the device's limits, and posts the receives.
func (c *conn) createQueues(out, in slots) error {
	c.device = c.endpoint.Device()
	limits, err := c.device.Query()
	if err != nil {
		return err
	}
	c.limits = limits
	c.capacity = verbs.Capacity{Requests: maxEntries - 2*fewSlots, Receives: in.count + 1, Segments: min(maxSegments, limits.Segments)}
	if c.domain != nil { // it sends only acknowledgements
		c.capacity.Requests, c.capacity.Segments = acceptorsRequests, 1
	} else if c.provider.isTight() {
		c.capacity.Requests = tightEntries - 2*fewSlots
	}
	c.capacity.Requests = min(c.capacity.Requests, limits.Requests, limits.Completions-c.capacity.Receives)
	if c.capacity.Requests < 2*fewSlots || c.capacity.Receives > limits.Requests {
		return fmt.Errorf("RDMA device %s has queues of only %d entries", c.device.Name(), min(limits.Requests, limits.Completions))
	}
	c.capacity.Batch = min(maxChain, c.capacity.Requests/4)
	if c.queue, err = c.endpoint.NewQueuePair(c.pd, c.capacity); err != nil {
		return c.provider.explainPinning("a connection's queues", err)
	}
	live.Lock()
	live.conns[c] = true
	live.Unlock()
	return c.createSlots(out, in)
}

func (c *conn) createSlots(out, in slots) error {
	outSize, inSize := out.count*out.size, in.count*in.size
	mem, err := unix.Mmap(-1, 0, outSize+inSize+in.size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		return err
	}
	_ = unix.Madvise(mem, unix.MADV_HUGEPAGE)
	_ = unix.Madvise(mem, unix.MADV_DONTDUMP) // it holds the guest's secrets
	c.buffers = mem
	if c.registered, err = c.register(mem, verbs.LocalWrite); err != nil {
		return err
	}
	c.reachable = []verbs.Region{c.registered}
	out.mem, in.mem = mem[:outSize], mem[outSize:]
	c.out, c.in, c.marker = out, in, c.segment(in.mem[inSize:])
	c.inbox = make(chan received, in.count)
	var receives []verbs.Segment
	for i := range in.count {
		receives = append(receives, c.segment(in.at(i)))
	}
	return c.queue.Post(receives, nil, nil)
}

// register pins some buffers on the device's node.
func (c *conn) register(mem []byte, access verbs.Access) (verbs.Region, error) {
	c.port.Node.Place(mem)
	region, err := c.pd.Register(mem, access|relaxed(c.Options))
	return region, c.provider.explainPinning(fmt.Sprint(len(mem)>>10, " KiB of buffers"), err)
}

// relaxed is safe since all data is read only after a SEND's completion, which no access overtakes.
func relaxed(options fabric.Options) verbs.Access {
	if options.StrictOrdering {
		return 0
	}
	return verbs.Relaxed
}

func (c *conn) start() {
	c.connected = true
	c.workers.Go(func() {
		err := c.takeCompletions()
		for began := time.Now(); errors.Is(err, verbs.ErrFlushed) && c.ctx.Err() == nil && time.Since(began) < causeTimeout; {
			deliverErrors(c.device)
			_ = notify.Sleep(c.ctx, causeTimeout/100)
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
	if errors.Is(cause, errRemoved) {
		c.removed.Store(true)
	}
	c.stop(cause)
}

func (c *conn) Encrypt(records *fabric.Records) { c.records = records }

// Expose takes a while the first time, so it holds no lock of the connection meanwhile.
func (c *conn) Expose(buf []byte) error {
	if c.segment(buf).Length != 0 { // only this goroutine changes what that reads
		return nil
	} else if c.ctx.Err() != nil {
		return context.Cause(c.ctx)
	}
	region, err := c.exposures.expose(c.device, buf, func() (verbs.Region, error) { return c.register(buf, 0) })
	if err == nil {
		c.state.Update(func() { c.reachable = append(c.reachable, region) })
	}
	return err
}

func (c *conn) MaxMessage() int { return c.maxMessage }
func (c *conn) Node() numa.Node { return c.port.Node }
func (c *conn) Rate() uint64    { return c.port.Rate }

// Timers reads them back from the device.
func (c *conn) Timers() (verbs.Timers, error) { return c.queue.Timers() }

func (c *conn) Abort() {
	c.fail(fabric.ErrAborted)
	c.aborting.Do(func() {
		c.endpoint.Interrupt()
		if c.queue == nil {
			return
		}
		c.queue.Interrupt()
		c.workers.Wait()
		live.Lock()
		delete(live.conns, c)
		live.Unlock()
		c.state.Lock() // a post that has not seen the end yet holds it
		defer c.state.Unlock()
		if c.domain != nil && c.connected && !c.limits.EarlyFlush && c.fence() {
			c.workers.Go(c.disconnect) // the guest may be waiting
			return
		}
		if c.connected { // iWARP would otherwise close gracefully, which takes cxgb4 a minute on a dead link
			_ = c.queue.Fail() // destroying the queues ends them in any case
		}
		c.disconnect()
		if err := c.destroyQueues(); c.domain != nil && c.connected && err != nil {
			c.domain.unfenced.CompareAndSwap(nil, &err)
		}
	})
}

// fence ends the peer's writes with one command to the device, where destroying the queues
// takes several. A device flushes receives in order and behind any write that it has begun, so
// the marker's completion shows that it is done. To disconnect is no fence on iWARP.
func (c *conn) fence() bool {
	// Soft-RoCE flushes only what was posted before.
	if c.queue.Post([]verbs.Segment{c.marker}, nil, nil) != nil || c.queue.Fail() != nil {
		return false
	}
	const spin = 200 * time.Microsecond
	batch := make([]verbs.Completion, maxChain)
	for range fenceTimeout / spin {
		polled, err := c.queue.Poll(batch, spin, false)
		if err != nil {
			return false
		}
		if slices.ContainsFunc(polled, func(done verbs.Completion) bool { return done.ID == c.marker.Addr && done.Status == verbs.Flushed }) {
			return true
		}
	}
	return false
}

func (c *conn) disconnect() {
	if !c.connected {
		return
	}
	if err := c.endpoint.Disconnect(); !errors.Is(err, unix.EINVAL) { // the peer was first
		_ = c.report(err)
	}
}

func (c *conn) destroyQueues() error {
	if c.queue == nil || c.destroyed {
		return nil
	}
	c.destroyed = true
	return c.report(c.queue.Close())
}

// report logs a failure of the clean-up and returns it, unless the device has gone.
func (c *conn) report(err error) error {
	if err != nil && c.device != nil && isGone(c.device) {
		c.removed.Store(true)
		return nil
	}
	return report(c.Log, err)
}

// freeDevice releases all that the connection has of the device, but not the
// buffers, which the last message may still be read from.
func (c *conn) freeDevice() {
	c.Abort()
	c.freeing.Do(func() {
		c.workers.Wait()
		_ = c.destroyQueues() // it has been reported
		c.unpin()
		if c.exposures != nil {
			_ = c.report(c.exposures.leave(c.endpoint.Device()))
		}
		_ = report(c.Log, c.endpoint.Close())
		if c.removed.Load() {
			c.provider.letGo()
		}
	})
}

func (c *conn) Close() {
	c.freeDevice()
	if c.domain != nil {
		c.domain.forget(c)
	}
	c.unmap()
}

func (c *conn) unpin() {
	if c.registered.Registration != nil {
		_ = c.report(c.registered.Close())
		c.registered.Registration = nil
	}
}

func (c *conn) unmap() {
	_ = unix.Munmap(c.buffers) // there may be none
	c.buffers = nil
}
