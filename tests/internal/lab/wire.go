package lab

import (
	"bytes"
	"net"
	"slices"
	"sync"
	"testing"
	"time"
)

// Wire is the TCP link between two proxies. It fails on cue. Under TLS, only
// AfterBytes can be a cue.
type Wire struct {
	// Address is for the source to dial.
	Address string
	ended   <-chan struct{}

	mu      sync.Mutex // guards the fields below
	conns   []net.Conn
	strands []*strand
	silent  bool
	down    bool
	oneWay  bool
	epoch   int // connections of an earlier one carry nothing more
	carried int
	cues    []cue
	holding []cue // the holds that have been reached
	tamper  func([]byte)
}

// strand is one connection through the wire.
type strand struct {
	near, far net.Conn
	carried   int // towards the destination
}

// Cue says whether a moment has come, by the bytes that are about to cross towards
// the destination and by what has.
type Cue func(next []byte, at Place) bool

// Place is what has crossed towards the destination.
type Place struct {
	carried   int  // bytes, on all connections
	committed bool // the commit, on this connection
}

type cue struct {
	when Cue
	do   func()
	back bool // it is about the bytes towards the source
	// reached, if set, has a token from the moment until the test takes that up.
	reached chan struct{}
}

// HoldLoaded is HoldAt for the destination QEMU's word that it has loaded the
// guest, which is the last that libvirt waits for.
func (w *Wire) HoldLoaded() Hold {
	w.At(Seal, func() {})
	return w.hold(loaded, true)
}

// NewWire leads from a port on loopback to a peer.
func NewWire(t testing.TB, peer string) *Wire {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	Check(t, err)
	return Splice(t, listener, func() (net.Conn, error) { return net.Dial("tcp", peer) })
}

// Splice leads from a listener to wherever dial does.
func Splice(t testing.TB, listener net.Listener, dial func() (net.Conn, error)) *Wire {
	w := &Wire{Address: listener.Addr().String(), ended: t.Context().Done()}
	t.Cleanup(func() {
		_ = listener.Close()
		w.Reset()
	})
	go func() {
		for {
			near, err := listener.Accept()
			if err != nil {
				return
			}
			w.connect(near, dial)
		}
	}()
	return w
}

func (w *Wire) connect(near net.Conn, dial func() (net.Conn, error)) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.silent {
		w.conns = append(w.conns, near)
		return
	}
	if !w.down {
		if far, err := dial(); err == nil {
			w.conns = append(w.conns, near, far)
			s := &strand{near: near, far: far}
			w.strands = append(w.strands, s)
			go w.carry(s, w.epoch, true)
			go w.carry(s, w.epoch, false)
			return
		}
	}
	_ = near.Close()
}

// At calls do once, at the cue, before the bytes that gave it go on.
func (w *Wire) At(when Cue, do func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.cues = append(w.cues, cue{when: when, do: do})
}

// Hold is a moment at which the wire keeps one connection's bytes back.
type Hold struct{ reached, released chan struct{} }

// HoldAt is At for the test's own goroutine. Cues come in the order of the calls.
func (w *Wire) HoldAt(when Cue) Hold { return w.hold(when, false) }

// HoldReply is HoldAt for the next reply that the destination gives to a request.
func (w *Wire) HoldReply() Hold {
	return w.hold(func(next []byte, _ Place) bool { return bytes.Contains(next, []byte(`{"id":`)) }, true)
}

// HoldWelcome is HoldAt for the first bytes that come back, which without TLS are the welcome.
func (w *Wire) HoldWelcome() Hold {
	return w.hold(func([]byte, Place) bool { return true }, true)
}

func (w *Wire) hold(when Cue, back bool) Hold {
	h := Hold{make(chan struct{}, 1), make(chan struct{})}
	keepBack := func() {
		select {
		case <-h.released:
		case <-w.ended:
		}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.cues = append(w.cues, cue{when, keepBack, back, h.reached})
	return h
}

// Do waits for the moment, calls do, and lets the bytes go on.
func (h Hold) Do(t testing.TB, do func()) {
	t.Helper()
	select {
	case <-h.reached:
	case <-time.After(Patience):
		t.Fatal("waited in vain for a cue")
	}
	defer close(h.released)
	do()
}

// Tamper lets change alter what goes to the destination.
func (w *Wire) Tamper(change func([]byte)) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.tamper = change
}

// Reset breaks all connections, and tells both ends. A hold that the test has yet to take up loses
// its bytes with them, so it waits for those to come again.
func (w *Wire) Reset() {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, conn := range w.conns {
		reset(conn)
	}
	w.conns = nil
	for _, c := range slices.Backward(w.holding) {
		select {
		case <-c.reached:
			w.cues = slices.Insert(w.cues, 0, c)
		default:
		}
	}
	w.holding = nil
}

func reset(conn net.Conn) {
	_ = conn.(*net.TCPConn).SetLinger(0)
	_ = conn.Close()
}

// Busy returns the numbers of the connections that have carried more than some bytes
// towards the destination. Connections count from 0, in the order in which they were made.
func (w *Wire) Busy(bytes int) (numbers []int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for i, s := range w.strands {
		if s.carried > bytes {
			numbers = append(numbers, i)
		}
	}
	return numbers
}

// ResetOnly is Reset for the connections with these numbers.
func (w *Wire) ResetOnly(numbers ...int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, i := range numbers {
		reset(w.strands[i].near)
		reset(w.strands[i].far)
	}
}

// SetDown breaks all connections and turns new ones away, or takes them again.
func (w *Wire) SetDown(down bool) {
	w.mu.Lock()
	w.down = down
	w.mu.Unlock()
	if down {
		w.Reset()
	}
}

// SetSilent loses all traffic, or lets that of new connections through again.
func (w *Wire) SetSilent(silent bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.silent = silent
	w.epoch++
}

// LoseWayBack loses all that goes towards the source from now on.
func (w *Wire) LoseWayBack() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.oneWay = true
}

func (w *Wire) carry(s *strand, epoch int, forward bool) {
	from, to := s.near, s.far
	if !forward {
		from, to = to, from
	}
	committed := false
	pass := func(data []byte, err error) error {
		w.watch(s, data, forward, committed)
		w.mu.Lock()
		if forward {
			s.carried += len(data)
		}
		lost := w.silent || w.epoch != epoch || w.oneWay && !forward
		w.mu.Unlock()
		if !lost && err == nil {
			_, err = to.Write(data)
		}
		if err != nil && !lost {
			_ = to.(*net.TCPConn).CloseWrite()
		}
		return err
	}
	for buffer := make([]byte, 256<<10); ; {
		n, err := from.Read(buffer)
		data := buffer[:n]
		// The commit and what follows it are two moments, even if they come in one read.
		if end := commitEnd(data); end > 0 {
			if pass(data[:end], nil) != nil {
				return
			}
			data, committed = data[end:], true
		}
		if pass(data, err) != nil {
			return
		}
	}
}

func (w *Wire) watch(s *strand, next []byte, forward, committed bool) {
	w.mu.Lock()
	var due func()
	isOpen := slices.Contains(w.conns, s.near)
	if isOpen && len(w.cues) > 0 && w.cues[0].back != forward && w.cues[0].when(next, Place{w.carried, committed}) {
		if c := w.cues[0]; c.reached != nil {
			c.reached <- struct{}{}
			w.holding = append(w.holding, c)
		}
		due, w.cues = w.cues[0].do, w.cues[1:]
	}
	if forward {
		if w.carried += len(next); w.tamper != nil {
			w.tamper(next)
		}
	}
	w.mu.Unlock()
	if due != nil {
		due()
	}
}
