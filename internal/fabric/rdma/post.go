//go:build cgo

package rdma

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/fabric/verbs"
)

// A request's ID is its number with this bit, which no buffer's address has.
const requestBit = 1 << 63

// chain is the work requests that the next call into the device will post.
type chain struct {
	requests []verbs.Request
	segments []verbs.Segment
}

func (c *conn) Post(writes []fabric.Write, message [][]byte) error {
	if size := fabric.Size(message); size > c.maxMessage {
		return fmt.Errorf("a message of %d bytes exceeds the limit of %d", size, c.maxMessage)
	}
	c.state.Lock()
	defer c.state.Unlock()
	err := c.chainWrites(writes)
	if err == nil && c.credits < 2 {
		// The last credit is kept for returning credits.
		if err = c.flush(nil); err == nil {
			err = c.state.Await(c.ctx, func() bool { return c.credits >= 2 && c.hasRoom() })
		}
	}
	if err == nil {
		err = c.send(kindMessage, message)
	}
	if err != nil {
		c.chain = chain{}
		c.fail(err)
		return context.Cause(c.ctx)
	}
	return nil
}

// chainWrites adds the writes, split at the device's scatter-gather limit. It
// leaves room in the chain for a SEND.
func (c *conn) chainWrites(writes []fabric.Write) error {
	for _, w := range writes {
		for addr, data := w.Addr, w.Data; len(data) > 0; {
			if err := c.makeRoom(); err != nil {
				return err
			}
			count := min(len(data), c.capacity.Segments)
			c.requests = append(c.requests, verbs.Request{Write: true, RemoteKey: w.Key, RemoteAddr: addr, Segments: uint32(count)})
			for _, piece := range data[:count] {
				segment := c.segment(piece)
				if segment.Length == 0 {
					return errors.New("a write's data is not in exposed memory")
				}
				c.segments, addr = append(c.segments, segment), addr+uint64(len(piece))
			}
			data = data[count:]
		}
	}
	return c.makeRoom()
}

// hasRoom says whether one more request fits the send queue, beside those kept
// for returning credits.
func (c *conn) hasRoom() bool {
	return int(c.posted-c.completed)+len(c.requests) < c.capacity.Requests-slots
}

// makeRoom waits with an empty chain only, since others use it meanwhile.
func (c *conn) makeRoom() error {
	if len(c.requests) < c.capacity.Batch && c.hasRoom() {
		return nil
	}
	if err := c.flush(nil); err != nil {
		return err
	}
	return c.state.Await(c.ctx, c.hasRoom)
}

// segment describes mem, or is empty if mem is not registered.
func (c *conn) segment(mem []byte) verbs.Segment {
	addr := verbs.Address(mem)
	for _, r := range c.regions {
		if addr >= r.Addr && addr+uint64(len(mem)) <= r.Addr+r.size {
			return verbs.Segment{Addr: addr, Length: uint32(len(mem)), Key: r.LocalKey}
		}
	}
	return verbs.Segment{}
}

// send ends the chain with a SEND, which also returns all the credits owed. A
// credit shows that the peer has received this send slot's previous message.
func (c *conn) send(kind byte, message [][]byte) error {
	slot := c.buffers[c.sends%slots*c.sendSlot:][:0]
	slot = binary.BigEndian.AppendUint16(slot, uint16(len(c.used)+c.unannounced))
	slot = append(slot, kind, 0, 0, 0, 0, 0)
	for _, piece := range message {
		slot = append(slot, piece...)
	}
	c.requests = append(c.requests, verbs.Request{Segments: 1})
	c.segments = append(c.segments, c.segment(slot))
	err := c.flush(c.used)
	c.sends, c.credits, c.used, c.unannounced = c.sends+1, c.credits-1, c.used[:0], 0
	return err
}

// flush posts the receives and the chain, in one call.
func (c *conn) flush(receives []verbs.Segment) error {
	requests, segments := c.requests, c.segments
	c.requests, c.segments = requests[:0], segments[:0]
	if c.ctx.Err() != nil {
		return context.Cause(c.ctx)
	}
	if len(requests) == 0 {
		return nil
	}
	for i := range requests {
		c.posted++
		requests[i].ID, requests[i].Signalled = c.posted|requestBit, c.posted%uint64(c.capacity.Batch) == 0
	}
	var size uint64
	for _, s := range segments {
		size += uint64(s.Length)
	}
	c.counters.Sent.Add(size)
	c.counters.WorkRequests.Add(uint64(len(requests) + len(receives)))
	c.counters.CgoCalls.Add(1)
	return c.queue.Post(receives, requests, segments)
}

// returnCredits sends credits by themselves once half of them are owed.
func (c *conn) returnCredits() error {
	if len(c.used)+c.unannounced < slots/2 || c.credits == 0 || int(c.posted-c.completed) >= c.capacity.Requests {
		return nil
	}
	return c.send(kindCredits, nil)
}
