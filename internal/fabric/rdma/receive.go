//go:build cgo

package rdma

import (
	"context"
	"encoding/binary"
	"errors"
	"math"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/fabric/verbs"
)

const forever = time.Duration(math.MaxInt64)

// pollers counts the connections that never sleep. They get half of the CPUs at most:
// more would starve the heartbeats, and break the link.
var pollers atomic.Int32

// spinTime returns how long to poll an empty queue before sleeping on it.
func (p *Provider) spinTime() time.Duration {
	const coresToSpare = 8
	switch {
	case p.Completion == "poll":
		return forever
	case p.Completion == "event" || runtime.GOMAXPROCS(0) < coresToSpare:
		return 0
	}
	return 50 * time.Microsecond
}

func (c *conn) takeCompletions() error {
	c.node.Enter()
	spin, busy := c.provider.spinTime(), time.Now()
	if spin == forever {
		if pollers.Add(1) <= int32(max(1, runtime.GOMAXPROCS(0)/2)) {
			defer pollers.Add(-1)
		} else {
			pollers.Add(-1)
			spin = 0
		}
	}
	batch := make([]verbs.Completion, 2*slots)
	for err := c.complete(nil); ; {
		if err != nil {
			return err
		}
		sleep := time.Since(busy) >= spin
		var polled []verbs.Completion
		c.counters.CgoCalls.Add(1)
		if polled, err = c.queue.Poll(batch, sleep); err != nil {
			return err
		}
		if len(polled) > 0 {
			err, busy = c.complete(polled), time.Now()
		}
		switch {
		case err != nil || len(polled) == len(batch):
		case sleep:
			c.counters.CgoCalls.Add(2) // one that finds nothing, and one after the wake-up
			err = c.queue.Wait()
		default:
			runtime.Gosched()
			err = context.Cause(c.ctx)
		}
	}
}

func (c *conn) complete(polled []verbs.Completion) error {
	c.counters.Completions.Add(uint64(len(polled)))
	c.state.Lock()
	defer c.state.Unlock()
	defer c.state.Broadcast()
	for _, completion := range polled {
		if err := completion.Err(); err != nil {
			return err
		}
		if completion.ID&requestBit != 0 {
			c.completed = completion.ID &^ requestBit
		} else if err := c.takeMessage(completion); err != nil {
			return err
		}
	}
	return c.returnCredits()
}

func (c *conn) takeMessage(completion verbs.Completion) error {
	buffer := c.buffers[completion.ID-c.regions[0].Addr:][:c.recvSlot]
	if completion.Length < creditHeader {
		return errors.New("the peer sent a message without a header")
	}
	if c.credits += int(binary.BigEndian.Uint16(buffer)); c.credits > slots {
		return errors.New("the peer returned more credits than it has")
	}
	c.progress.Add(1)
	c.counters.Received.Add(uint64(completion.Length))
	if buffer[2] == kindCredits {
		c.used = append(c.used, c.segment(buffer))
	} else {
		c.inbox <- received{c.segment(buffer), buffer[creditHeader:completion.Length]} // it has room for every slot
	}
	return nil
}

func (c *conn) Receive() ([]byte, error) {
	if c.reading.Length != 0 {
		c.state.Lock()
		c.used, c.reading = append(c.used, c.reading), verbs.Segment{}
		if err := c.returnCredits(); err != nil {
			c.fail(err)
		}
		c.state.Unlock()
	}
	select {
	case r := <-c.inbox:
		c.reading = r.slot
		return r.message, nil
	case <-c.ctx.Done():
		return nil, context.Cause(c.ctx)
	}
}
