package rdma

import (
	"encoding/binary"
	"errors"
	"sync"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/fabric/verbs"
)

const (
	// A message takes a quarter of the road at most, and so fits once the peer has said that
	// all but a quarter is read.
	roadShare = 4
	// maxOnRoad holds a batch with its operations.
	maxOnRoad        = 1<<20 + 64<<10
	minRoad, maxRoad = 128 << 10, 1 << 30
	// pinnableShare keeps one road from taking what other lanes and the guest need.
	pinnableShare = 8
	// worthGathering is the least that is sent from where it lies, and not from a copy.
	worthGathering = 1 << 10
)

// road is a ring at the accepting end, into which large messages are written. A SEND announces
// each. The dialling end has a ring of its own, for the pieces that the device cannot reach
// where they are. A position counts bytes over all laps.
type road struct {
	wished bool
	mem    []byte // this end's ring
	grant         // the accepting end's; its size is 0 until there is one
	owed   bool   // the grant is yet to be sent

	end   uint64 // behind the last message
	freed uint64 // behind the last that has been read
	told  uint64 // what the accepting end has last said of that

	pieces [][]byte
}

// place returns the position of the next message. None is split at the end of a lap.
func (r *road) place(length int) uint64 {
	if size := uint64(r.Size); r.end%size+uint64(length) > size {
		return r.end + size - r.end%size
	}
	return r.end
}

func (r *road) fits(length int) bool { return r.place(length)+uint64(length)-r.freed <= uint64(r.Size) }
func (r *road) maxMessage() int      { return min(int(r.Size)/roadShare, maxOnRoad) }

// roads keeps those of one migration within a bound.
type roads struct {
	mu    sync.Mutex // guards the fields below
	left  uint64
	taken map[*conn]uint64
}

func newRoads(bound uint64) *roads { return &roads{left: bound, taken: map[*conn]uint64{}} }

// take returns how much of size a connection may have, or 0.
func (r *roads) take(c *conn, size int) int {
	r.mu.Lock()
	defer r.mu.Unlock()
	if size = int(min(uint64(size), r.left)); size < minRoad {
		return 0
	}
	r.taken[c], r.left = uint64(size), r.left-uint64(size)
	return size
}

func (r *roads) give(c *conn) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.left += r.taken[c]
	delete(r.taken, c)
}

// afford returns how much of a wish this process can pin, or 0.
func (c *conn) afford(size uint64) int {
	if size = min(size, c.provider.Pinnable()/pinnableShare, maxRoad); size < minRoad {
		return 0
	}
	return int(size) &^ (minRoad/2 - 1)
}

// Widen implements fabric.Card.
func (c *conn) Widen(size int) {
	if size = c.afford(uint64(size)); size == 0 || c.ctx.Err() != nil {
		return
	}
	mem, _, err := c.allocate(size, relaxed(c.Options))
	if err != nil {
		c.Log.Warn("this lane's staged pages go in small messages", "cause", err)
		return
	}
	c.state.Lock()
	defer c.state.Unlock()
	c.road.mem, c.road.wished = mem, true
	if err = c.awaitCredit(); err == nil {
		err = c.send(kindWish, [][]byte{binary.BigEndian.AppendUint32(nil, uint32(size))})
	}
	if err != nil {
		c.fail(err)
	}
}

// takeWish makes the road on a goroutine of its own, since pinning takes a while.
func (c *conn) takeWish(body []byte) error {
	if c.domain == nil || c.road.wished || len(body) < 4 {
		return errors.New("the peer asked for a road out of turn")
	}
	c.road.wished = true
	wished := uint64(binary.BigEndian.Uint32(body))
	c.workers.Go(func() {
		var mem []byte
		var granted grant
		if size := c.domain.roads.take(c, c.afford(wished)); size > 0 {
			ring, region, err := c.allocate(size, verbs.RemoteWrite|relaxed(c.Options))
			if err == nil {
				mem, granted = ring, grant{uint32(size), region.RemoteKey, region.Addr}
			} else {
				c.Log.Warn("this lane's staged pages come in small messages", "cause", err)
			}
		}
		c.state.Lock()
		defer c.state.Unlock()
		c.road.mem, c.road.grant, c.road.owed = mem, granted, true
		if err := c.answer(); err != nil {
			c.fail(err)
		}
	})
	return nil
}

func (c *conn) takeGrant(body []byte) error {
	var granted grant
	_, err := binary.Decode(body, binary.BigEndian, &granted)
	if err != nil || c.domain != nil || c.road.Size != 0 || int(granted.Size) > len(c.road.mem) {
		return errors.New("the peer granted a road that was not asked for")
	}
	c.road.grant = granted
	c.maxMessage.Store(int64(max(c.MaxMessage(), c.road.maxMessage())))
	return nil
}

// takeFreed hears how far the accepting end has read, modulo 2³².
func (c *conn) takeFreed(low uint32) error {
	r := &c.road
	if c.domain != nil || r.Size == 0 {
		return nil
	}
	if r.freed += uint64(low - uint32(r.freed)); r.freed > r.end {
		return errors.New("the peer has read more of the road than was written")
	}
	return nil
}

// takeOnRoad finds the message that a SEND announces.
func (c *conn) takeOnRoad(body []byte) ([]byte, error) {
	r := &c.road
	if c.domain == nil || r.Size == 0 || len(body) < 4 || int(binary.BigEndian.Uint32(body)) > r.maxMessage() {
		return nil, errors.New("the peer announced a message that cannot be on the road")
	}
	length := int(binary.BigEndian.Uint32(body))
	at := r.place(length)
	r.end = at + uint64(length)
	return r.mem[at%uint64(r.Size):][:length], nil
}

// sendOnRoad writes a message that is too large for a slot, and announces it.
func (c *conn) sendOnRoad(message [][]byte, length int) error {
	r := &c.road
	if !r.fits(length) {
		if err := c.flush(nil); err != nil {
			return err
		}
		if err := c.state.Await(c.ctx, func() bool { return r.fits(length) }); err != nil {
			return err
		}
	}
	at := r.place(length)
	r.end, r.pieces = at+uint64(length), r.pieces[:0]
	at %= uint64(r.Size)
	// Copies go to where the peer will have them, so that they last as long.
	rest, copies := r.mem[at:][:length], false
	for _, piece := range message {
		switch last := len(r.pieces) - 1; {
		case len(piece) == 0:
		case len(piece) >= worthGathering && c.segment(piece).Length != 0:
			r.pieces, copies = append(r.pieces, piece), false
		case copies:
			r.pieces[last] = r.pieces[last][:len(r.pieces[last])+copy(rest, piece)]
		default:
			r.pieces, copies = append(r.pieces, rest[:copy(rest, piece)]), true
		}
		rest = rest[len(piece):]
	}
	if err := c.chainWrite(fabric.Write{Key: r.Key, Addr: r.Addr + at, Data: r.pieces}); err != nil {
		return err
	}
	if err := c.awaitCredit(); err != nil {
		return err
	}
	var announcement [4]byte
	binary.BigEndian.PutUint32(announcement[:], uint32(length))
	return c.send(kindOnRoad, [][]byte{announcement[:]})
}
