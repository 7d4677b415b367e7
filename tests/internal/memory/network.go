// Package memory is a fabric inside one process, with faults on demand. It
// proves the logic above the fabric, and nothing about RDMA.
package memory

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/tests/softdomain"
)

// Network is a fabric.Provider for both ends. Set its fields before any use.
type Network struct {
	// Devices is the number of links, each with a domain of its own. 0 means 1.
	Devices int
	// Limits, if set, replaces what the domains report.
	Limits *fabric.Limits
	// LockedMemory, if set, is what each end may pin.
	LockedMemory uint64
	// Delays, if set, gives each direction of each connection a function that tells
	// how long its next post spends on the wire.
	Delays func(greeting []byte, dialler bool) func() time.Duration
	// Tamper may change a write's data on the wire.
	Tamper func(data []byte)
	// Refuse may fail a registration.
	Refuse func(size int, access fabric.Access) error

	mu        sync.Mutex // guards the fields below
	listeners map[string]*listener
	made      int
	conns     []*conn
	down      map[int]bool
	removed   []int
}

// Cut breaks the connections for which pick is true. A silent cut loses their
// traffic from now on, and tells neither end.
func (n *Network) Cut(silent bool, pick func(device int) bool) {
	for _, c := range n.accepted() {
		if pick(c.device) {
			c.cut(silent)
		}
	}
}

// Strand breaks connections at the dialling end only. The other end is not told,
// and a post that was on its way there takes late longer, and then still lands.
func (n *Network) Strand(late time.Duration, pick func(device int) bool) {
	for _, c := range n.accepted() {
		if pick(c.device) {
			c.peer.late.Store(int64(late))
			c.cut(true)
			c.peer.stop(errCut)
		}
	}
}

// accepted returns the accepting ends that are not broken.
func (n *Network) accepted() []*conn {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.conns = slices.DeleteFunc(n.conns, func(c *conn) bool { return c.ctx.Err() != nil })
	return slices.Clone(n.conns)
}

// SetDown says whether a device refuses new connections.
func (n *Network) SetDown(device int, down bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.down == nil {
		n.down = map[int]bool{}
	}
	n.down[device] = down
}

// Remove takes a device away for good.
func (n *Network) Remove(device int) {
	n.mu.Lock()
	n.removed = append(n.removed, device)
	n.mu.Unlock()
	n.Cut(false, func(d int) bool { return d == device })
}

func (n *Network) isRemoved(device int) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Contains(n.removed, device)
}

// Locals implements fabric.Provider.
func (n *Network) Locals() []netip.Addr { return nil }

// Pinnable implements fabric.Provider.
func (n *Network) Pinnable() uint64 { return cmp.Or(n.LockedMemory, math.MaxInt64) }

// Listen implements fabric.Provider.
func (n *Network) Listen(_ netip.Addr, _ []netip.Addr, options fabric.Options) (fabric.Listener, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.listeners == nil {
		n.listeners = map[string]*listener{}
	}
	l := &listener{network: n, counters: options.Counters, requests: make(chan *request), closed: make(chan struct{})}
	for device := range max(n.Devices, 1) {
		n.made++
		l.addrs = append(l.addrs, fmt.Sprintf("memory%d:%d", device, n.made))
		l.domains = append(l.domains, &domain{network: n, device: device})
		n.listeners[l.addrs[device]] = l
	}
	return l, nil
}

// Links implements fabric.Provider.
func (n *Network) Links(addrs []string, options fabric.Options) ([]fabric.Link, error) {
	var links []fabric.Link
	for device, addr := range addrs {
		links = append(links, &link{n, addr, device, options.Counters})
	}
	return links, nil
}

type domain struct {
	softdomain.Domain
	network *Network
	device  int
}

func (d *domain) Limits() fabric.Limits {
	limits := *cmp.Or(d.network.Limits, new(d.Domain.Limits()))
	limits.Pinnable = d.network.Pinnable()
	return limits
}

func (d *domain) Register(mem []byte, access fabric.Access) (fabric.Region, error) {
	if d.network.isRemoved(d.device) {
		return nil, fabric.ErrGone
	}
	if d.network.Refuse != nil {
		if err := d.network.Refuse(len(mem), access); err != nil {
			return nil, err
		}
	}
	return d.Domain.Register(mem, access)
}

// Revoke breaks the connections too, as it does on real verbs.
func (d *domain) Revoke() error {
	err := d.Domain.Revoke()
	for _, c := range d.network.accepted() {
		if c.domain == &d.Domain {
			c.cut(false)
		}
	}
	return err
}

type listener struct {
	network  *Network
	counters *fabric.Counters
	addrs    []string
	domains  []*domain
	requests chan *request
	closed   chan struct{}
	closing  sync.Once
}

func (l *listener) Addrs() []string { return l.addrs }
func (l *listener) Close()          { l.closing.Do(func() { close(l.closed) }) }

func (l *listener) Accept() (fabric.Request, error) {
	select {
	case r := <-l.requests:
		return r, nil
	case <-l.closed:
		return nil, fabric.ErrAborted
	}
}

type link struct {
	network  *Network
	addr     string
	device   int
	counters *fabric.Counters
}

func (k *link) String() string { return k.addr }

func (k *link) Dial(ctx context.Context, greeting []byte) (fabric.Conn, []byte, error) {
	k.network.mu.Lock()
	l, down := k.network.listeners[k.addr], k.network.down[k.device]
	k.network.mu.Unlock()
	errUnreachable := errors.New(k.addr + " is unreachable")
	if l == nil || down || k.network.isRemoved(k.device) {
		return nil, nil, errUnreachable
	}
	r := &request{link: k, listener: l, greeting: greeting, done: make(chan struct{})}
	select {
	case l.requests <- r:
		<-r.done
		return r.dialled, r.answer, r.err
	case <-l.closed:
		return nil, nil, errUnreachable
	case <-ctx.Done():
		return nil, nil, context.Cause(ctx)
	}
}

type request struct {
	link     *link
	listener *listener
	greeting []byte

	done    chan struct{} // closed once the fields below are set
	dialled fabric.Conn
	answer  []byte
	err     error
}

func (r *request) Greeting() []byte      { return r.greeting }
func (r *request) Domain() fabric.Domain { return r.listener.domains[r.link.device] }

func (r *request) Reject(reason string) {
	r.err = &fabric.Rejected{Reason: reason}
	close(r.done)
}

func (r *request) Accept(answer []byte) (fabric.Conn, error) {
	network, device := r.link.network, r.link.device
	dialled := newConn(network, device, new(softdomain.Domain), r.link.counters)
	accepted := newConn(network, device, &r.listener.domains[device].Domain, r.listener.counters)
	if network.Delays != nil {
		dialled.delay, accepted.delay = network.Delays(r.greeting, true), network.Delays(r.greeting, false)
	}
	join(dialled, accepted)
	network.mu.Lock()
	network.conns = append(network.conns, accepted)
	network.mu.Unlock()
	if network.isRemoved(device) { // since Dial looked
		accepted.cut(false)
	}
	r.dialled, r.answer = dialled, answer
	close(r.done)
	return accepted, nil
}
