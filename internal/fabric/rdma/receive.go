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

// received is a record, and the slot that it holds until it has been read.
type received struct {
	record []byte
	slot   verbs.Segment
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

func (c *conn) takeSend(completion verbs.Completion) error {
	buffer := c.in.mem[completion.ID-verbs.Address(c.in.mem):][:c.in.size]
	if completion.Length < sendHeader {
		return errors.New("the peer sent a message without a header")
	}
	if c.credits += int(binary.BigEndian.Uint16(buffer)); c.credits > c.out.count {
		return errors.New("the peer returned more credits than it has")
	}
	c.Counters.Received.Add(uint64(completion.Length))
	if buffer[2] == kindCredits {
		c.used = append(c.used, c.segment(buffer))
	} else {
		c.inbox <- received{buffer[sendHeader:completion.Length], c.segment(buffer)} // it has room for every slot
	}
	return nil
}

// Receive opens a record out of place, so that no memory which a device can reach holds its plain text.
func (c *conn) Receive() ([]byte, error) {
	c.release()
	select {
	case c.reading = <-c.inbox:
	case <-c.ctx.Done():
		return nil, context.Cause(c.ctx)
	}
	if c.records == nil {
		return c.reading.record, nil
	}
	defer c.release()
	var err error
	c.plain, err = c.records.Open(c.plain[:0], c.reading.record)
	return c.plain, err
}

// release lets the peer reuse the slot of the last message.
func (c *conn) release() {
	if c.reading.slot.Length == 0 {
		return
	}
	c.state.Lock()
	defer c.state.Unlock()
	c.used = append(c.used, c.reading.slot)
	c.reading = received{}
	if err := c.answer(); err != nil {
		c.fail(err)
	}
}
