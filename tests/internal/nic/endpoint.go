package nic

import (
	"net/netip"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/fabric/numa"
	"github.com/qrdma/qrdma-proxy/internal/fabric/verbs"
)

type endpoint struct {
	host        *Host
	events      chan verbs.Event
	interrupted chan struct{}
	interrupt   sync.Once

	bound, closed bool
	port          uint16 // that it listens on, or dials
	ackTimeout    uint8
	queue         *queuePair
	peer          *endpoint
	connected     bool
	pathMTU       int       // the dialling end's, at both ends
	givesUp       time.Time // a dial that has had no answer
}

// NewEndpoint implements verbs.Library.
func (h *Host) NewEndpoint() (verbs.Endpoint, error) {
	h.state.Lock()
	defer h.state.Unlock()
	return h.newEndpoint(), nil
}

func (h *Host) newEndpoint() *endpoint {
	h.usage.Held++
	return &endpoint{host: h, events: make(chan verbs.Event, 1024), interrupted: make(chan struct{}), ackTimeout: defaultAckTimeout}
}

func (e *endpoint) locked(do func() error) error {
	e.host.state.Lock()
	defer e.host.state.Unlock()
	return do()
}

func (e *endpoint) tell(event verbs.Event) { e.events <- event }

func (e *endpoint) Next() (verbs.Event, error) {
	select {
	case <-e.interrupted:
		return verbs.Event{}, os.ErrClosed
	default:
	}
	select {
	case event := <-e.events:
		return event, nil
	case <-e.interrupted:
		return verbs.Event{}, os.ErrClosed
	}
}

func (e *endpoint) Interrupt() { e.interrupt.Do(func() { close(e.interrupted) }) }

func (e *endpoint) Close() error {
	e.Interrupt()
	return e.locked(func() error { e.close(); return nil })
}

func (e *endpoint) close() {
	if e.closed {
		return
	}
	h := e.host
	if e.queue != nil && !e.queue.destroyed {
		h.fault("an endpoint is closed before its queue pair")
	}
	if h.listeners[e.port] == e {
		delete(h.listeners, e.port)
	}
	for e.closed = true; len(e.events) > 0; {
		if request, ok := (<-e.events).Request.(*endpoint); ok {
			request.close()
		}
	}
	if e.connected {
		e.disconnect()
	} else if e.peer != nil && (e.queue == nil || e.queue.peer == nil) {
		e.peer.tell(verbs.Event{Type: verbs.Rejected})
	}
	h.usage.Held--
}

func (e *endpoint) Device() verbs.Device {
	if !e.bound {
		return nil
	}
	return e.host
}

func (e *endpoint) Port() (verbs.Port, error) {
	return verbs.Port{Active: true, Rate: e.host.Rate, MTU: e.host.MTU, PathMTU: e.pathMTU, Node: numa.Anywhere}, nil
}

func (e *endpoint) SetTypeOfService(uint8) error { return nil }

func (e *endpoint) SetAckTimeout(exponent uint8) error {
	e.ackTimeout = exponent
	return nil
}

func (e *endpoint) Bind(addr netip.AddrPort) error {
	return e.locked(func() error {
		switch {
		case addr.Addr() != e.host.addr || e.host.removed:
			return syscall.ENODEV
		case e.host.listeners[addr.Port()] != nil:
			return syscall.EADDRINUSE
		}
		e.bound, e.port = true, addr.Port()
		return nil
	})
}

func (e *endpoint) Listen(int) error {
	return e.locked(func() error { e.host.listeners[e.port] = e; return nil })
}

func (e *endpoint) ResolveAddr(_ netip.Addr, peer netip.AddrPort, _ time.Duration) error {
	e.bound, e.port = true, peer.Port()
	e.tell(verbs.Event{Type: verbs.AddrResolved})
	return nil
}

func (e *endpoint) ResolveRoute(time.Duration) error {
	if !e.host.IWARP { // whose TCP agrees on a size
		e.pathMTU = e.host.MTU
	}
	e.tell(verbs.Event{Type: verbs.RouteResolved})
	return nil
}

// padded is private data as InfiniBand delivers it.
func padded(data []byte) []byte {
	return append(slices.Clone(data), make([]byte, max(0, maxPrivateData-len(data)))...)
}

func (e *endpoint) Connect(data []byte) error {
	time.Sleep(e.host.RoundTrip)
	lost := e.host.Unanswered != nil && e.host.Unanswered()
	return e.locked(func() error {
		far := e.host.Far
		e.host.usage.Dials++
		switch listener := far.listeners[e.port]; {
		case len(data) > maxPrivateData:
			return syscall.EINVAL
		case lost:
			e.givesUp = time.Now().Add(e.host.GiveUp)
		case e.host.down || far.removed:
			e.tell(verbs.Event{Type: verbs.Unreachable})
		case listener == nil:
			e.tell(verbs.Event{Type: verbs.Rejected, Status: 8})
		default:
			request := far.newEndpoint()
			request.bound, request.pathMTU, request.peer, e.peer = true, e.pathMTU, e, request
			listener.tell(verbs.Event{Type: verbs.ConnectRequest, Data: padded(data), Request: request})
		}
		return nil
	})
}

func (e *endpoint) Accept(data []byte) error {
	return e.locked(func() error {
		if e.peer.closed || e.peer.queue.destroyed || e.host.removed {
			return syscall.EINVAL
		}
		e.connected, e.peer.connected = true, true
		join(e.peer.queue, e.queue)
		e.tell(verbs.Event{Type: verbs.Established})
		e.peer.tell(verbs.Event{Type: verbs.Established, Data: padded(data)})
		return nil
	})
}

func (e *endpoint) Reject(reason string) error {
	return e.locked(func() error {
		e.peer.tell(verbs.Event{Type: verbs.Rejected, Data: padded([]byte(reason))})
		return nil
	})
}

func (e *endpoint) Disconnect() error {
	return e.locked(func() error {
		if !e.connected {
			return syscall.EINVAL
		}
		// On iWARP it only closes one half, and the peer's writes still land.
		if e.disconnect(); e.host.IWARP {
			e.queue.closing = !e.queue.failed
		} else {
			e.host.usage.Firmware += command
			e.queue.fail(verbs.Flushed)
		}
		return nil
	})
}

func (e *endpoint) disconnect() {
	if e.connected = false; !e.queue.silent && !e.queue.stranded && !e.host.Leaky {
		e.peer.tell(verbs.Event{Type: verbs.Disconnected})
	}
}
