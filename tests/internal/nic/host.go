package nic

import (
	"fmt"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/fabric/memlock"
	"github.com/qrdma/qrdma-proxy/internal/fabric/verbs"
	"github.com/qrdma/qrdma-proxy/internal/notify"
)

// Settings describe two hosts and the link between them.
type Settings struct {
	Profile
	// Rate is in bytes a second, and 0 takes no time.
	Rate      uint64
	RoundTrip time.Duration
	// LockedMemory is each host's limit, or 0 for none.
	LockedMemory uint64
	// RegionsTaken is how many regions other programs hold.
	RegionsTaken int
	// Cores, if set, makes registration take its time on that many. Holes says that it allocates too.
	Cores int
	Holes bool
	// Hollow moves no data of a WRITE but that of its first segment, if that is short.
	Hollow bool
	// Paused returns for how much longer the link holds all traffic back, as flow control may.
	Paused func() time.Duration
	// Tamper may change the data of a request on the wire.
	Tamper func(data []byte)
	// Unanswered says whether connection requests are lost now.
	Unanswered func() bool
	// Leaky lets writes through that a key or a fence should have stopped, as a broken device might.
	Leaky bool
}

// Network is two hosts with one NIC each.
type Network struct {
	Settings
	Near, Far *Host

	state  notify.Cond // guards all that changes in the model
	queues []*queuePair
	down   bool
	faults []string
}

// Host is a verbs.Library, and its one device.
type Host struct {
	*Network
	addr  netip.Addr
	cores chan struct{}
	keys  chan struct{} // is full during a command that makes a key
	// MTU is the port's. It may be changed before the first connection.
	MTU int

	removed   bool
	listeners map[uint16]*endpoint
	regions   map[uint32]*region
	lastKey   uint32
	pinned    uint64
	busyUntil time.Time // of its way out
	usage     Usage
}

// Usage is what a host's device has been made to do.
type Usage struct {
	// Held counts the endpoints, domains, queue pairs and regions that are open now.
	Held                    int
	PeakRegions             int
	PeakPinned, PeakTargets uint64 // all that is pinned, and what of it takes WRITEs
	Relaxed                 bool   // some region has had relaxed ordering
	Stalled                 time.Duration
	// Firmware is the time of the commands on queue pairs.
	Firmware time.Duration
	// Lingered is the time of the closes that have waited for a peer which could not answer.
	Lingered time.Duration
	Dials    int
	targets  uint64
}

// New returns a network. Under synctest, it must be called in the bubble.
func New(s Settings) *Network {
	n := &Network{Settings: s}
	host := func(addr string) *Host {
		return &Host{Network: n, addr: netip.MustParseAddr(addr), cores: make(chan struct{}, s.Cores), keys: make(chan struct{}, 1), MTU: page,
			listeners: map[uint16]*endpoint{}, regions: map[uint32]*region{}}
	}
	n.Near, n.Far = host("192.0.2.1"), host("192.0.2.2")
	return n
}

// Faults lists the misuses of the device that hardware would not even report.
func (n *Network) Faults() []string {
	n.state.Lock()
	defer n.state.Unlock()
	return slices.Clone(n.faults)
}

func (n *Network) fault(format string, args ...any) {
	n.faults = append(n.faults, fmt.Sprintf(format, args...))
}

// Cut breaks the connections for which pick is true. After a silent cut, their traffic is lost.
func (n *Network) Cut(silent bool, pick func(device int) bool) {
	n.eachConnection(pick, func(dialled *queuePair) {
		if dialled.silent, dialled.peer.silent = true, true; !silent {
			dialled.fail(retriesExceeded)
			dialled.peer.fail(retriesExceeded)
		}
	})
}

// Strand breaks connections at the dialling end only. What was on its way takes late longer, and still lands.
func (n *Network) Strand(late time.Duration, pick func(device int) bool) {
	n.eachConnection(pick, func(dialled *queuePair) {
		for _, p := range dialled.wire {
			p.arrival = p.arrival.Add(late)
		}
		dialled.stranded, dialled.peer.silent = true, true
		dialled.fail(retriesExceeded)
	})
}

func (n *Network) eachConnection(pick func(int) bool, do func(dialled *queuePair)) {
	n.state.Update(func() {
		n.queues = slices.DeleteFunc(n.queues, func(q *queuePair) bool { return q.failed })
		for _, q := range n.queues {
			if pick(0) {
				do(q)
			}
		}
	})
	n.wakeAll()
}

func (n *Network) wakeAll() {
	n.state.Update(func() {
		for _, q := range n.queues {
			q.wake()
		}
	})
}

// Forge gives both ends of each connection a SEND that neither has posted, as somebody on the path can.
func (n *Network) Forge(data []byte) {
	n.eachConnection(func(int) bool { return true }, func(dialled *queuePair) {
		for _, q := range []*queuePair{dialled, dialled.peer} {
			if len(q.receives) > 0 && !q.failed {
				q.receive(data)
			}
		}
	})
}

// Evict unmaps the pages of the far host's on-demand regions, as writeback does.
func (n *Network) Evict() {
	n.state.Update(func() {
		for _, r := range n.Far.regions {
			clear(r.present)
		}
	})
}

// SetDown says whether the link refuses new connections.
func (n *Network) SetDown(_ int, down bool) { n.state.Update(func() { n.down = down }) }

// Remove takes the far host's device away for good.
func (n *Network) Remove(int) {
	n.state.Update(func() {
		n.Far.removed = true
		for _, e := range n.Far.listeners {
			e.tell(verbs.Event{Type: verbs.DeviceRemoval})
		}
	})
	n.Cut(false, func(int) bool { return true })
}

// Usage returns the host's so far.
func (h *Host) Usage() Usage {
	h.state.Lock()
	defer h.state.Unlock()
	return h.usage
}

// Names implements verbs.Library, as the next few do.
func (h *Host) Names() ([]string, error) { return []string{h.Name()}, nil }
func (h *Host) Addresses() ([]netip.Prefix, error) {
	return []netip.Prefix{netip.PrefixFrom(h.addr, 24)}, nil
}
func (h *Host) Source(netip.Addr) netip.Addr     { return h.addr }
func (h *Host) Devices() ([]verbs.Device, error) { return []verbs.Device{h}, nil }

func (h *Host) LockedMemory() (limit, pinned uint64) {
	h.state.Lock()
	defer h.state.Unlock()
	return h.limit(), h.pinned
}

func (h *Host) limit() uint64 {
	if h.Settings.LockedMemory == 0 {
		return memlock.Unlimited
	}
	return h.Settings.LockedMemory
}

// pin is called with the lock held.
func (h *Host) pin(size uint64) error {
	if size > h.limit()-h.pinned {
		return h.NoRoom
	}
	h.pinned += size
	h.usage.PeakPinned = max(h.usage.PeakPinned, h.pinned)
	return nil
}

// Name implements verbs.Device, as the rest do.
func (h *Host) Name() string { return h.Profile.Name + "_0" }

func (h *Host) Query() (verbs.Attributes, error) {
	h.state.Lock()
	defer h.state.Unlock()
	if h.removed {
		return verbs.Attributes{}, syscall.EIO
	}
	return verbs.Attributes{RegionSize: 1 << 62, Regions: h.Regions, Requests: 1 << 13, Segments: h.Segments, Completions: 1 << 16,
		OnDemand: h.OnDemand, IWARP: h.IWARP, Firmware: "model", EarlyFlush: h.EarlyFlush}, nil
}

// TakeError implements [verbs.Device]. The model has no asynchronous events.
func (h *Host) TakeError() (verbs.AsyncError, bool) { return verbs.AsyncError{}, false }
