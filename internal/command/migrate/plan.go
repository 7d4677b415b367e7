package migrate

import (
	"fmt"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/host/virt"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// pool is one kind of a peer's memory, and the guests that are planned for it.
type pool struct {
	free uint64 // before the evacuation
	// A guest needs what it has now in order to arrive, and may grow to its size.
	resident, size uint64
}

func (p *pool) fits(m virt.Memory) bool { return p.resident+m.Resident <= p.free }
func (p *pool) spare() float64          { return float64(p.free) - float64(p.size) }

// target is a peer that takes guests.
type target struct {
	config.Peer
	ordinary, huge pool

	// What it has last said, and since when it has taken nothing.
	askedAt   time.Time
	room      int
	trouble   error
	downSince time.Time
}

func newTarget(peer config.Peer, answer rdmaproto.Answer) *target {
	return &target{Peer: peer, ordinary: pool{free: answer.FreeMemory}, huge: pool{free: answer.FreeHugeMemory}}
}

func (t *target) poolFor(m virt.Memory) *pool {
	if m.HugePages {
		return &t.huge
	}
	return &t.ordinary
}

func (t *target) reserve(m virt.Memory) {
	p := t.poolFor(m)
	p.resident, p.size = p.resident+m.Resident, p.size+m.Size
}

func (t *target) release(m virt.Memory) {
	p := t.poolFor(m)
	p.resident, p.size = p.resident-m.Resident, p.size-m.Size
}

// choose returns the eligible target with the most memory to spare that a guest fits on, or nil.
func choose(targets []*target, m virt.Memory, eligible func(*target) bool) (best *target) {
	for _, t := range targets {
		if eligible(t) && t.poolFor(m).fits(m) && (best == nil || t.poolFor(m).spare() > best.poolFor(m).spare()) {
			best = t
		}
	}
	return best
}

func noRoom(m virt.Memory) string {
	kind := map[bool]string{false: "memory", true: "huge pages"}[m.HugePages]
	return fmt.Sprintf("no peer has %s of %s left for it; name another peer, or free some", humanize.IBytes(m.Resident), kind)
}
