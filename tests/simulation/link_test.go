package simulation

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/memory"
	"github.com/qrdma/qrdma-proxy/tests/internal/nic"
)

// link is the network between the proxies: pipes for TCP, and the in-memory fabric or
// a model of a NIC for RDMA. Each direction of each connection has a generator of its own, so that
// its delays do not depend on what the others do.
type link struct {
	scenario
	port     *listener
	rdma     breakable
	nic      *nic.Network // is rdma, if that is a model of a NIC
	provider fabric.Provider
	carried  func() // is told of each post
	pool     pool
	regions  atomic.Int64 // registered with the fabric

	mu    sync.Mutex // guards the fields below
	pipes []*end
	dials int
	down  map[kind]int // the outages and black holes under way
}

func newLink(s scenario, carried, pooled func()) *link {
	l := &link{scenario: s, port: newListener(), carried: carried, down: map[kind]int{}}
	l.pool.init(pooled)
	if s.NIC != nil {
		settings := *s.NIC
		settings.RoundTrip = 2 * s.Latency
		l.nic = nic.New(settings)
		l.rdma, l.provider = l.nic, l.nic.Provider()
		return l
	}
	network := &memory.Network{Devices: s.Devices, Refuse: s.refuser(), Delays: l.delays, LockedMemory: lockedMemory}
	if s.Limits != (fabric.Limits{}) {
		network.Limits = &s.Limits
	}
	l.rdma, l.provider = network, network
	return l
}

// breakable is the faults that a fabric can be given.
type breakable interface {
	Cut(silent bool, pick func(device int) bool)
	Strand(late time.Duration, pick func(device int) bool)
	SetDown(device int, down bool)
	Remove(device int)
}

func (s scenario) refuser() func(int, fabric.Access) error {
	var count atomic.Int32
	return func(_ int, access fabric.Access) error {
		switch {
		case s.Refuse == refusesAll, s.Refuse == refusesPinning && access == fabric.Pinned:
			return syscall.EPERM
		case s.Refuse == refusesSome && count.Add(1)%3 == 2:
			return syscall.ENOMEM
		}
		return nil
	}
}

func (s scenario) generator(purpose ...int) *rand.Rand {
	var key uint64
	for _, n := range purpose {
		key = key*1_000_003 + uint64(n) + 1
	}
	return rand.New(rand.NewPCG(s.Guest.Seed, key))
}

// pace returns the delays of one direction of a connection. Some are slow
// throughout, and some posts are held up, so that lanes overtake each other.
func (s scenario) pace(r *rand.Rand) func() time.Duration {
	usual := s.Latency * pick[time.Duration](r, 1, 1, 1, 3, 10)
	return func() time.Duration {
		return time.Duration(float64(usual) * r.Float64() * pick[float64](r, 1, 1, 1, 1, 1, 1, 1, 5))
	}
}

func (s scenario) limit(r *rand.Rand) func(int) int {
	if !s.ShortReads {
		return nil
	}
	return func(n int) int { return min(n, pick(r, n, n, 1+r.IntN(16), 1+r.IntN(10000))) }
}

// local returns the shape of one direction between a proxy and its QEMU.
func (s scenario) local(purpose ...int) shape {
	pace := s.pace(s.generator(purpose...))
	return shape{buffer: s.buffer(), delay: func([]byte) time.Duration { return pace() }, limit: s.limit(s.generator(append(purpose, 0)...))}
}

func (s scenario) buffer() int { return max(s.Buffer, 8<<10) }

func (l *link) delays(greeting []byte, dialler bool) func() time.Duration {
	join, _ := rdmaproto.ParseJoin(greeting)
	return l.delaysOf(join, dialler)
}

func (l *link) delaysOf(join rdmaproto.Join, dialler bool) func() time.Duration {
	direction := 0
	if dialler {
		direction = 1
	}
	pace := l.pace(l.generator(3, int(join.Lane), int(join.Attempt), direction))
	return func() time.Duration {
		l.carried()
		return pace()
	}
}

func (l *link) dial(context.Context, string) (net.Conn, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.down[outage] > 0 {
		return nil, errors.New("no route to host")
	} else if l.down[blackHole] > 0 {
		unanswered, _ := newPipe(shape{}, shape{})
		unanswered.silence()
		return unanswered, nil
	}
	// The first write is a greeting, and tells which lane this is. Under TLS that is hidden, so
	// any connection whose records are large counts as a lane of the pool.
	const tlsRecord = 0x14 // or more; a record's length begins with 0
	var near *end
	l.dials++
	join := rdmaproto.Join{Lane: uint16(rdmaproto.FirstPoolLane + rdmaproto.MaxPoolLanes + l.dials)}
	var forward, back func() time.Duration
	there := shape{buffer: 8 * l.buffer(), limit: l.limit(l.generator(4)), delay: func(data []byte) time.Duration {
		if forward == nil {
			if hello, err := rdmaproto.ReadGreeting[rdmaproto.Hello](bytes.NewReader(data)); err == nil {
				join, _ = rdmaproto.ParseJoin(hello.Join)
			}
			forward, back = l.delaysOf(join, true), l.delaysOf(join, false)
			l.pool.join(join, near.reset)
		}
		if l.Encrypt == "" || data[0] < tlsRecord {
			l.pool.carry(join, len(data))
		}
		return forward()
	}}
	hither := shape{buffer: 8 * l.buffer(), limit: l.limit(l.generator(5)), delay: func([]byte) time.Duration { return back() }}
	near, err := l.port.dial(there, hither)
	if err != nil {
		return nil, err
	}
	l.pipes = append(l.pipes, near)
	return near, nil
}

// cut breaks connections on both fabrics.
func (l *link) cut(how kind, chosen func(int) bool) {
	late := 30 * l.Latency
	if how == strand {
		l.rdma.Strand(late, chosen)
	} else {
		l.rdma.Cut(how == silence, chosen)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.pipes = slices.DeleteFunc(l.pipes, func(p *end) bool {
		switch {
		case !chosen(0):
			return false
		case how == strand:
			p.strand(late)
		case how == silence:
			p.silence()
		default:
			p.reset()
		}
		return true
	})
}

// countDown begins or ends a time in which no connection can be made.
func (l *link) countDown(how kind, change int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.down[how] += change
	for device := range max(l.Devices, 1) {
		l.rdma.SetDown(device, l.down[outage]+l.down[blackHole] > 0)
	}
}
