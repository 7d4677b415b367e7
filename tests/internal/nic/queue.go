package nic

import (
	"math/bits"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/fabric/verbs"
)

// The statuses of enum ibv_wc_status that the model gives.
const lengthError, protectionError, remoteAccessError, retriesExceeded = 1, 4, 10, 12

type queuePair struct {
	*domain
	endpoint *endpoint
	capacity verbs.Capacity
	pins     uint64
	peer     *queuePair

	completed   chan struct{} // has a token once an armed queue has a completion
	moved       chan struct{} // has a token when the wire has changed
	interrupted chan struct{}
	interrupt   sync.Once

	rnrTimer                 uint8
	maySend                  bool
	failed, destroyed, armed bool
	silent, stranded         bool
	closing                  bool          // gracefully
	flushDue                 time.Duration // of polling, until the receives are flushed
	writableUntil            time.Time     // although it has failed
	receives                 []verbs.Segment
	wire                     []*packet // requests on their way
	answers                  []answer  // signalled ones that have landed
	posted, freed            int       // a place in the send queue is free once a later completion is polled
	completions              []completion
}

type packet struct {
	verbs.Request
	number   int
	segments []verbs.Segment
	arrival  time.Time
	data     []byte // once it has left the sender's memory
	length   uint64
}

type completion struct {
	verbs.Completion
	number int // of a request
}

type answer struct {
	completion
	due time.Time
}

func roundUp(n int) int { return 1 << bits.Len(uint(n-1)) }

func (e *endpoint) NewQueuePair(pd verbs.ProtectionDomain, capacity verbs.Capacity) (verbs.QueuePair, error) {
	const leastEntry = 64
	h := e.host
	q := &queuePair{domain: pd.(*domain), endpoint: e, capacity: capacity,
		completed: make(chan struct{}, 1), moved: make(chan struct{}, 1), interrupted: make(chan struct{})}
	if h.RequestSize > 0 {
		request := max(leastEntry, h.RequestSize*capacity.Segments/h.Segments)
		q.pins = uint64(roundUp(capacity.Requests)*request + (roundUp(capacity.Receives)+2*roundUp(capacity.Requests+capacity.Receives))*leastEntry)
	}
	err := e.locked(func() error {
		if capacity.Segments > h.Segments {
			return syscall.EINVAL
		}
		if err := h.pin(q.pins); err != nil {
			return err
		}
		e.queue = q
		q.users++
		h.usage.Held++
		return nil
	})
	if err != nil {
		return nil, err
	}
	return q, nil
}

func join(dialled, accepted *queuePair) {
	n := dialled.host.Network
	dialled.peer, accepted.peer = accepted, dialled
	dialled.maySend, accepted.maySend = true, !n.IWARP
	n.queues = append(n.queues, dialled)
	go dialled.carry()
	go accepted.carry()
}

func signal(token chan struct{}) {
	select {
	case token <- struct{}{}:
	default:
	}
}

func (q *queuePair) wake() {
	if signal(q.moved); q.peer != nil {
		signal(q.peer.moved)
	}
}

func (q *queuePair) Post(receives []verbs.Segment, requests []verbs.Request, segments []verbs.Segment) error {
	h := q.host
	h.state.Lock()
	defer h.state.Unlock()
	switch {
	case q.destroyed:
		h.fault("a destroyed queue pair is posted to")
		return syscall.EINVAL
	case h.removed:
		return syscall.EIO
	case len(q.receives)+len(receives) > q.capacity.Receives, len(requests) > q.capacity.Batch, q.posted-q.freed+len(requests) > q.capacity.Requests:
		h.fault("a queue overflows")
		return syscall.ENOMEM
	case len(requests) > 0 && !q.maySend && !q.failed:
		h.fault("a request is posted before the connection may carry one")
		return syscall.EINVAL
	}
	q.receives = append(q.receives, receives...)
	for _, r := range requests {
		if int(r.Segments) > q.capacity.Segments {
			h.fault("a request has %d segments", r.Segments)
			return syscall.EINVAL
		}
		q.posted++
		p := &packet{Request: r, number: q.posted, segments: slices.Clone(segments[:r.Segments])}
		for _, s := range p.segments {
			p.length += uint64(s.Length)
		}
		segments = segments[r.Segments:]
		if q.failed {
			q.complete(completion{verbs.Completion{ID: r.ID, Status: verbs.Flushed}, p.number})
			continue
		}
		p.arrival = h.depart(p.length).Add(h.RoundTrip / 2)
		q.wire = append(q.wire, p)
	}
	if q.failed {
		q.flushReceives()
	}
	signal(q.moved)
	return nil
}

// depart returns when that many more bytes will have left the host.
func (h *Host) depart(length uint64) time.Time {
	const headers = 82 // for each packet of RoCE v2 on Ethernet, with the gap
	if now := time.Now(); now.After(h.busyUntil) {
		h.busyUntil = now
	}
	if h.Rate > 0 {
		h.busyUntil = h.busyUntil.Add(time.Duration(float64(length+(length+page-1)/page*headers) / float64(h.Rate) * float64(time.Second)))
	}
	return h.busyUntil
}

// carry is the wire from this end.
func (q *queuePair) carry() {
	timer := time.NewTimer(time.Hour)
	defer timer.Stop()
	for {
		q.host.state.Lock()
		next := q.step(time.Now())
		over := q.destroyed && (len(q.wire) == 0 || q.peer.destroyed)
		q.host.state.Unlock()
		if over {
			return
		}
		if next.IsZero() {
			<-q.moved
			continue
		}
		timer.Reset(max(time.Until(next), time.Nanosecond))
		select {
		case <-q.moved:
		case <-timer.C:
		}
	}
}

// step does what is due, and returns when there is more.
func (q *queuePair) step(now time.Time) (next time.Time) {
	for len(q.wire) > 0 && !q.wire[0].arrival.After(now) {
		p := q.wire[0]
		if stall := q.land(p, now); stall > 0 {
			q.peer.host.usage.Stalled += stall
			p.arrival = now.Add(stall)
		} else if len(q.wire) > 0 {
			q.wire = q.wire[1:]
		}
	}
	for ; len(q.answers) > 0 && !q.answers[0].due.After(now); q.answers = q.answers[1:] {
		q.complete(q.answers[0].completion)
	}
	if len(q.wire) > 0 {
		next = q.wire[0].arrival
	}
	if len(q.answers) > 0 && (next.IsZero() || q.answers[0].due.Before(next)) {
		next = q.answers[0].due
	}
	return next
}

// gather reads a request's data as late as a NIC could.
func (q *queuePair) gather(p *packet) bool {
	const longestKept = 2 << 10
	if p.data != nil {
		return true
	}
	p.data = []byte{}
	for i, s := range p.segments {
		r, mem := q.resolve(s.Key, s.Addr, uint64(s.Length))
		if r == nil {
			return false
		}
		if !q.host.Hollow || !p.Write || i == 0 && len(mem) <= longestKept {
			p.data = append(p.data, mem...)
		}
	}
	if q.host.Tamper != nil {
		q.host.Tamper(p.data)
	}
	return true
}

// land applies a request at the peer, or returns how long it stalls first.
func (q *queuePair) land(p *packet, now time.Time) (stall time.Duration) {
	peer := q.peer
	leaks := p.Write && (q.host.Leaky || !peer.destroyed && now.Before(peer.writableUntil))
	if q.silent || peer.failed && !leaks {
		return 0
	}
	if q.host.Paused != nil {
		if left := q.host.Paused(); left > 0 {
			return left
		}
	}
	if !q.gather(p) {
		q.fail(protectionError)
		return 0
	}
	peer.maySend = true
	switch {
	case min(int(p.length), q.endpoint.pathMTU) > peer.host.MTU:
		q.fail(retriesExceeded)
		return 0
	case p.Write:
		r, mem := peer.resolve(p.RemoteKey, p.RemoteAddr, p.length)
		if r == nil || !r.isTarget() {
			q.fail(remoteAccessError)
			peer.fail(remoteAccessError)
			return 0
		}
		if !r.touch(p.RemoteAddr-verbs.Address(r.mem), p.length) {
			return rnrWait(peer.rnrTimer)
		}
		copy(mem, p.data)
	case len(peer.receives) == 0:
		q.host.fault("a SEND finds no receive")
		q.fail(retriesExceeded)
		return 0
	case !peer.receive(p.data):
		return 0
	}
	if p.Signalled && !q.failed {
		q.answers = append(q.answers, answer{completion{verbs.Completion{ID: p.ID}, p.number}, now.Add(q.host.RoundTrip / 2)})
	}
	return 0
}

// receive puts a SEND into the oldest receive, and says whether it fits.
func (q *queuePair) receive(data []byte) bool {
	slot := q.receives[0]
	r, mem := q.resolve(slot.Key, slot.Addr, uint64(slot.Length))
	if r == nil || len(mem) < len(data) {
		q.fail(lengthError)
		return false
	}
	q.receives = q.receives[1:]
	q.complete(completion{Completion: verbs.Completion{ID: slot.Addr, Length: uint32(copy(mem, data))}})
	return true
}

func (q *queuePair) complete(c completion) {
	if q.completions = append(q.completions, c); len(q.completions) > q.capacity.Requests+q.capacity.Receives+1 {
		q.host.fault("a completion queue overflows")
	}
	if q.armed {
		q.armed = false
		signal(q.completed)
	}
}

// fail moves the queues to the error state. Of the requests on their way, only those of a
// stranded connection have left, and go on.
func (q *queuePair) fail(status uint32) {
	if q.failed {
		return
	}
	q.failed, q.answers = true, nil
	if q.wire = slices.DeleteFunc(q.wire, func(p *packet) bool { return !q.stranded || !q.gather(p) }); status != verbs.Flushed {
		q.complete(completion{Completion: verbs.Completion{Status: status}})
	}
	q.flushReceives()
	q.wake()
}

func (q *queuePair) flushReceives() {
	if q.flushDue > 0 {
		return
	}
	for _, slot := range q.receives {
		q.complete(completion{Completion: verbs.Completion{ID: slot.Addr, Status: verbs.Flushed}})
	}
	q.receives = nil
}

// Poll counts its spin toward a late flush, since the caller holds a lock that would keep a bubble's clock from moving.
func (q *queuePair) Poll(into []verbs.Completion, spin time.Duration, arm bool) ([]verbs.Completion, error) {
	q.host.state.Lock()
	defer q.host.state.Unlock()
	if q.flushDue > 0 && len(q.completions) == 0 {
		q.flushDue -= spin
		q.flushReceives()
	}
	n := min(len(into), len(q.completions))
	for i, c := range q.completions[:n] {
		into[i], q.freed = c.Completion, max(q.freed, c.number)
	}
	q.completions, q.armed = q.completions[n:], q.armed || arm
	return into[:n], nil
}

func (q *queuePair) Wait() error {
	select {
	case <-q.completed:
		return nil
	case <-q.interrupted:
		return os.ErrClosed
	}
}

func (q *queuePair) Interrupt() { q.interrupt.Do(func() { close(q.interrupted) }) }

func (q *queuePair) SetRNRTimer(code uint8) error {
	return q.endpoint.locked(func() error {
		if q.host.IWARP {
			q.host.fault("an RNR timer is set on iWARP")
			return syscall.EINVAL
		}
		q.rnrTimer = code
		return nil
	})
}

func (q *queuePair) Timers() (verbs.Timers, error) {
	return verbs.Timers{AckTimeout: q.endpoint.ackTimeout, RNRTimer: q.rnrTimer}, nil
}

func (q *queuePair) Fail() error {
	return q.endpoint.locked(func() error {
		h := q.host
		if q.closing {
			return syscall.EINVAL
		}
		if h.usage.Firmware += command; !q.failed {
			q.flushDue = h.LateFlush
		}
		if h.EarlyFlush && !q.failed {
			q.writableUntil = time.Now().Add(command)
		}
		q.fail(verbs.Flushed)
		return nil
	})
}

func (q *queuePair) Close() error {
	time.Sleep(time.Until(q.endpoint.givesUp))
	return q.endpoint.locked(func() error {
		h := q.host
		q.fail(verbs.Flushed)
		q.destroyed = true
		q.wake()
		q.users--
		h.pinned -= q.pins
		h.usage.Held--
		if h.usage.Firmware += h.Destroy; q.closing && q.silent {
			h.usage.Lingered += h.Linger
		}
		return nil
	})
}
