package rdma

import (
	"context"
	"encoding/binary"
	"errors"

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
	if err := fabric.CheckPost(c, writes, message, c.records == nil); err != nil {
		return err
	}
	c.state.Lock()
	defer c.state.Unlock()
	if err := c.post(writes, message); err != nil {
		c.chain = chain{}
		c.fail(err)
		return context.Cause(c.ctx)
	}
	return nil
}

func (c *conn) post(writes []fabric.Write, message [][]byte) error {
	for _, w := range writes {
		if err := c.chainWrite(w); err != nil {
			return err
		}
	}
	// The last credit is kept for returning credits.
	if err := c.await(func() bool { return c.credits >= 2 && c.hasRoom() }); err != nil {
		return err
	}
	return c.send(c.records.Seal(c.header(kindMessage), message))
}

// chainWrite adds a write, split at the device's scatter-gather limit.
func (c *conn) chainWrite(w fabric.Write) error {
	for addr, data := w.Addr, w.Data; len(data) > 0; {
		if err := c.await(c.hasRoom); err != nil {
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
	return nil
}

// hasRoom says whether one more request fits the send queue, beside those kept
// for returning credits.
func (c *conn) hasRoom() bool {
	return int(c.posted-c.completed)+len(c.requests) < c.capacity.Requests-fewSlots
}

// await returns when ready holds and the chain has room. It waits with an empty chain only,
// since others use that meanwhile.
func (c *conn) await(ready func() bool) error {
	if len(c.requests) < c.capacity.Batch && ready() {
		return nil
	}
	if err := c.flush(nil); err != nil {
		return err
	}
	return c.state.Await(c.ctx, ready)
}

// segment describes mem, or is empty if mem is not registered.
func (c *conn) segment(mem []byte) verbs.Segment {
	addr := verbs.Address(mem)
	for i := range c.reachable {
		if r := &c.reachable[i]; addr >= r.Addr && addr+uint64(len(mem)) <= r.Addr+r.Size {
			return verbs.Segment{Addr: addr, Length: uint32(len(mem)), Key: r.LocalKey}
		}
	}
	return verbs.Segment{}
}

// header begins a SEND in the next slot, which returns all the credits owed. A credit shows that
// the peer has received that slot's previous message.
func (c *conn) header(kind byte) []byte {
	slot := binary.BigEndian.AppendUint16(c.out.at(c.sends)[:0], uint16(len(c.used)+c.unannounced))
	return append(slot, kind, 0)
}

// send ends the chain with a SEND.
func (c *conn) send(slot []byte) error {
	c.requests = append(c.requests, verbs.Request{Segments: 1})
	c.segments = append(c.segments, c.segment(slot))
	err := c.flush(c.used)
	c.sends++
	c.credits--
	c.used, c.unannounced = c.used[:0], 0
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
	c.Counters.Sent.Add(size)
	c.Counters.WorkRequests.Add(uint64(len(requests) + len(receives)))
	c.Counters.CgoCalls.Add(1)
	return c.queue.Post(receives, requests, segments)
}

// answer returns credits once half of them are owed, and no message has carried them. Only such
// a SEND may take the last credit, or both ends could be left with none.
func (c *conn) answer() error {
	if len(c.used)+c.unannounced < c.in.count/2 || c.credits == 0 || int(c.posted-c.completed) >= c.capacity.Requests {
		return nil
	}
	return c.send(c.header(kindCredits))
}
