package lab

import (
	"bytes"
	"net"
	"regexp"
	"sync"
	"testing"
)

// Wire is the TCP link between two proxies without TLS. It fails on cue.
type Wire struct {
	// Address is for the source to dial.
	Address string

	mu      sync.Mutex // guards the fields below
	conns   []net.Conn
	silent  bool
	epoch   int // connections of an earlier one carry nothing more
	carried int
	cues    []cue
	tamper  func([]byte)
}

// Cue says whether a moment has come, by the bytes that are about to cross towards
// the destination and by how many have.
type Cue func(next []byte, carried int) bool

type cue struct {
	when Cue
	do   func()
}

// Phases are the moments of a migration that faults are aimed at, in order.
var Phases = []struct {
	Name string
	Cue  Cue
}{
	{"set-up", Message("blocks")},
	{"the first pass", AfterBytes(4 * MiB)},
	{"a later pass", LaterPass},
	{"switchover", Message("seal")},
	{"the final acknowledgement", Message("finish")},
}

// Message is the cue of a control message.
func Message(name string) Cue {
	return func(next []byte, _ int) bool { return bytes.Contains(next, []byte(`{"type":"`+name+`"`)) }
}

// AfterBytes is the cue of an amount of traffic.
func AfterBytes(n int) Cue { return func(_ []byte, carried int) bool { return carried > n } }

var laterPass = regexp.MustCompile(`^[^{]*\{"type":"progress","body":\{"pass":([3-9]|\d\d)`)

// LaterPass is the cue of the third pass.
func LaterPass(next []byte, _ int) bool { return laterPass.Match(next) }

// NewWire leads from a port on loopback to a peer.
func NewWire(t testing.TB, peer string) *Wire {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	Check(t, err)
	return Splice(t, listener, func() (net.Conn, error) { return net.Dial("tcp", peer) })
}

// Splice leads from a listener to wherever dial does.
func Splice(t testing.TB, listener net.Listener, dial func() (net.Conn, error)) *Wire {
	w := &Wire{Address: listener.Addr().String()}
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
			far, err := dial()
			if err != nil {
				_ = near.Close()
				continue
			}
			w.mu.Lock()
			w.conns = append(w.conns, near, far)
			go w.carry(near, far, w.epoch, true)
			go w.carry(far, near, w.epoch, false)
			w.mu.Unlock()
		}
	}()
	return w
}

// At calls do once, at the cue, before the bytes that gave it go on.
func (w *Wire) At(when Cue, do func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.cues = append(w.cues, cue{when, do})
}

// Tamper lets change alter what goes to the destination.
func (w *Wire) Tamper(change func([]byte)) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.tamper = change
}

// Reset breaks all connections, and tells both ends.
func (w *Wire) Reset() {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, conn := range w.conns {
		_ = conn.(*net.TCPConn).SetLinger(0)
		_ = conn.Close()
	}
	w.conns = nil
}

// SetSilent loses all traffic, or lets that of new connections through again.
func (w *Wire) SetSilent(silent bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.silent = silent
	w.epoch++
}

func (w *Wire) carry(from, to net.Conn, epoch int, forward bool) {
	buffer := make([]byte, 256<<10)
	for {
		n, err := from.Read(buffer)
		if forward {
			w.watch(buffer[:n])
		}
		w.mu.Lock()
		lost := w.silent || w.epoch != epoch
		w.mu.Unlock()
		if !lost && err == nil {
			_, err = to.Write(buffer[:n])
		}
		if err != nil && !lost {
			_ = to.(*net.TCPConn).CloseWrite()
		}
		if err != nil {
			return
		}
	}
}

func (w *Wire) watch(next []byte) {
	w.mu.Lock()
	var due func()
	if len(w.cues) > 0 && w.cues[0].when(next, w.carried) {
		due, w.cues = w.cues[0].do, w.cues[1:]
	}
	if w.carried += len(next); w.tamper != nil {
		w.tamper(next)
	}
	w.mu.Unlock()
	if due != nil {
		due()
	}
}
