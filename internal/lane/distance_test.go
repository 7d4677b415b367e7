package lane

import (
	"bytes"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/flow"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

const farRoundTrip = 100 * ms

// slots is a ring of whole batches. It clears what is released, as the next read would overwrite it.
type slots struct {
	mem  []byte
	free chan uint64
}

func newSlots(count int) *slots {
	s := &slots{mem: make([]byte, count*maxTestBatch), free: make(chan uint64, count)}
	for i := range count {
		s.free <- uint64(i * maxTestBatch)
	}
	return s
}

func (s *slots) Memory() []byte { return s.mem }

func (s *slots) Release(start uint64) {
	clear(s.mem[start:][:maxTestBatch])
	s.free <- start
}

// comparingSink counts the bytes that arrive as they are in want.
type comparingSink struct {
	slowSink
	want         []byte
	right, wrong *atomic.Int64
}

func (s comparingSink) Pages(frame *rdmaproto.Frame) error {
	for _, op := range frame.Ops { // a frame has one run at most
		if bytes.Equal(frame.Payload, s.want[op.Offset:][:op.Length]) {
			s.right.Add(int64(op.Length))
		} else {
			s.wrong.Add(int64(op.Length))
		}
	}
	return nil
}

func TestOnlyWhatIsNotCompressedWaitsInTheRing(t *testing.T) {
	const ringSlots, ringSize, rounds = 2, 2 * maxTestBatch, 40
	for name, c := range map[string]struct {
		data        []byte
		memory      int
		least, most int64 // bytes in a round trip
	}{
		"text":                   {text(), 0, 4 * ringSize, 100 * ringSize},
		"noise":                  {noise(), 0, flow.MinBatch, ringSize},
		"text, in little memory": {text(), flow.MinWindow, flow.MinBatch, 2 * ringSize},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				k, ring := NewLink(unmetered(0), Fast), newSlots(ringSlots)
				k.Steer(flow.Goal{Downtime: flow.DefaultDowntime, Paused: true, Senders: 1, Memory: c.memory})
				sink := comparingSink{want: c.data, right: new(atomic.Int64), wrong: new(atomic.Int64)}
				pool := newPool(t, k, &path{rate: 12.5e6, roundTrip: farRoundTrip}, 2, peer{sink: sink})
				for began := time.Now(); time.Since(began) < rounds*farRoundTrip; {
					b := NewBatch()
					b.Ring, b.Start = ring, <-ring.free
					pages := ring.mem[b.Start:][:maxTestBatch]
					copy(pages, c.data)
					b.AddPages(0, 0, pages[:min(k.Plan().Batch, maxTestBatch)&^4095])
					if err := pool.Submit(t.Context(), b); err != nil {
						t.Fatal(err)
					}
				}
				if each := sink.right.Load() / rounds; each < c.least || each > c.most {
					t.Errorf("a round trip has carried %d bytes, not %d to %d", each, c.least, c.most)
				}
				if err := pool.Drain(t.Context()); err != nil || sink.wrong.Load() > 0 || len(ring.free) != ringSlots {
					t.Errorf("%d bytes are wrong, and %d slots are free: %v", sink.wrong.Load(), len(ring.free), err)
				}
			})
		})
	}
}

// The peer's queue of zero pages adds to the downtime, so it is short once QEMU could stop the guest.
func TestALongLinkHoldsManyZeroPagesOnlyWhileQEMUCannotStop(t *testing.T) {
	const rounds = 20
	for name, c := range map[string]struct {
		goal        flow.Goal
		least, most int // batches in a round trip
	}{
		"a paused guest":   {flow.Goal{Paused: true}, 100, 300},
		"far from the end": {flow.Goal{Left: 1 << 40}, 100, 300},
		"near it":          {flow.Goal{}, 30, 50},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				k := NewLink(unmetered(0), Off)
				c.goal.Downtime, c.goal.Senders = flow.DefaultDowntime, 1
				k.Steer(c.goal)
				pool := newPool(t, k, &path{rate: 12.5e6, roundTrip: farRoundTrip}, 2, peer{})
				for began := time.Now(); time.Since(began) < rounds*farRoundTrip; {
					b := NewBatch()
					b.AddZero(0, 0, 4<<20)
					if err := pool.Submit(t.Context(), b); err != nil {
						t.Fatal(err)
					}
				}
				if each := int(pool.Submitted()) / rounds; each < c.least || each > c.most {
					t.Errorf("a round trip has carried %d batches, not %d to %d", each, c.least, c.most)
				}
			})
		})
	}
}
