package rdma

import (
	"context"
	"encoding/binary"
	"errors"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/fabric/verbs"
)

// received is a message, and what it holds until it has been read.
type received struct {
	message []byte
	slot    verbs.Segment
	roadEnd uint64
}

// pollers counts the connections that never sleep. They get half of the CPUs at most:
// more would starve the heartbeats, and break the link.
var pollers atomic.Int32

func (c *conn) takeCompletions() error {
	const coresToSpare = 8
	c.port.Node.Enter()
	switch mode, cores := c.provider.Completion, runtime.GOMAXPROCS(0); {
	case mode == "poll":
		if pollers.Add(1) <= int32(max(1, cores/2)) {
			defer pollers.Add(-1)
			return c.poll(time.Millisecond, false)
		}
		pollers.Add(-1)
	case mode != "event" && cores >= coresToSpare:
		return c.poll(50*time.Microsecond, true)
	}
	return c.poll(0, true)
}

// poll tries an empty queue for as long as spin, anew after each completion, and then sleeps if it may.
func (c *conn) poll(spin time.Duration, sleeps bool) error {
	batch := make([]verbs.Completion, maxChain)
	err := c.complete(nil)
	for err == nil {
		var polled []verbs.Completion
		c.Counters.CgoCalls.Add(1)
		if polled, err = c.queue.Poll(batch, spin, sleeps); len(polled) > 0 {
			err = c.complete(polled)
		}
		switch {
		case err != nil:
		case !sleeps || len(polled) == len(batch) || spin > 0 && len(polled) > 0:
			err = context.Cause(c.ctx)
		default:
			c.Counters.CgoCalls.Add(2) // one that finds nothing, and one after the wake-up
			err = c.queue.Wait()
		}
	}
	return err
}

func (c *conn) complete(polled []verbs.Completion) error {
	c.Counters.Completions.Add(uint64(len(polled)))
	c.state.Lock()
	defer c.state.Unlock()
	defer c.state.Broadcast()
	for _, completion := range polled {
		if err := completion.Err(); err != nil {
			return err
		}
		if completion.ID&requestBit != 0 {
			c.completed = completion.ID &^ requestBit
		} else if err := c.takeSend(completion); err != nil {
			return err
		}
	}
	return c.answer()
}

func (c *conn) takeSend(completion verbs.Completion) (err error) {
	buffer := c.in.mem[completion.ID-verbs.Address(c.in.mem):][:slotSize]
	if completion.Length < sendHeader {
		return errors.New("the peer sent a message without a header")
	}
	if c.credits += int(binary.BigEndian.Uint16(buffer)); c.credits > c.out.count {
		return errors.New("the peer returned more credits than it has")
	}
	if err := c.takeFreed(binary.BigEndian.Uint32(buffer[4:])); err != nil {
		return err
	}
	c.progress.Add(1)
	c.Counters.Received.Add(uint64(completion.Length))
	slot, body := c.segment(buffer), buffer[sendHeader:completion.Length]
	switch buffer[2] {
	case kindCredits:
	case kindWish:
		err = c.takeWish(body)
	case kindGrant:
		err = c.takeGrant(body)
	case kindOnRoad:
		if body, err = c.takeOnRoad(body); err != nil {
			return err
		}
		c.Counters.Received.Add(uint64(len(body)))
		fallthrough
	default:
		c.inbox <- received{body, slot, c.road.end} // it has room for every slot
		return nil
	}
	c.used = append(c.used, slot)
	return err
}

func (c *conn) Receive() ([]byte, error) {
	if c.reading.slot.Length != 0 {
		c.release()
	}
	select {
	case c.reading = <-c.inbox:
		return c.reading.message, nil
	case <-c.ctx.Done():
		return nil, context.Cause(c.ctx)
	}
}

// release lets the peer reuse what the last message took.
func (c *conn) release() {
	c.state.Lock()
	defer c.state.Unlock()
	if c.used = append(c.used, c.reading.slot); c.domain != nil {
		c.road.freed = c.reading.roadEnd
	}
	c.reading = received{}
	if err := c.answer(); err != nil {
		c.fail(err)
	}
}
