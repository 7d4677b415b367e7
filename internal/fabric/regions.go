package fabric

import (
	"fmt"
	"math"
	"sync"
)

// SoftDomain is the Domain of the fabrics that place writes with the CPU. The
// zero value is ready.
type SoftDomain struct {
	// A store holds mu shared, so that revoking waits for those under way.
	mu      sync.RWMutex
	regions map[uint32]*softRegion
	lastKey uint32
	revoked bool
}

type softRegion struct {
	domain *SoftDomain
	key    uint32
	mem    []byte
	access Access
}

// Limits implements Domain.
func (d *SoftDomain) Limits() Limits {
	return Limits{OnDemand: true, Regions: math.MaxInt32, RegionSize: math.MaxInt64, Pinnable: math.MaxInt64}
}

// Register implements Domain.
func (d *SoftDomain) Register(mem []byte, access Access) (Region, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.revoked {
		return nil, ErrGone
	}
	if d.regions == nil {
		d.regions = map[uint32]*softRegion{}
	}
	d.lastKey++
	r := &softRegion{d, d.lastKey, mem, access}
	d.regions[r.key] = r
	return r, nil
}

// Revoke implements Domain.
func (d *SoftDomain) Revoke() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.regions, d.revoked = nil, true
	return nil
}

// Store calls store with the memory that a write names, if it may be written.
// Access to it lasts until store returns, so store must not block.
func (d *SoftDomain) Store(key uint32, addr uint64, length int, store func(mem []byte, access Access) error) error {
	d.mu.RLock()
	defer d.mu.RUnlock()
	r := d.regions[key]
	if r == nil || addr > uint64(len(r.mem)) || uint64(length) > uint64(len(r.mem))-addr {
		return fmt.Errorf("remote access error: key %#x does not cover %d bytes at %#x", key, length, addr)
	}
	return store(r.mem[addr:addr+uint64(length)], r.access)
}

func (r *softRegion) Key() uint32             { return r.key }
func (r *softRegion) Addr() uint64            { return 0 }
func (r *softRegion) Prefetch(_, _ int) error { return nil }

func (r *softRegion) Close() error {
	r.domain.mu.Lock()
	defer r.domain.mu.Unlock()
	delete(r.domain.regions, r.key)
	return nil
}
