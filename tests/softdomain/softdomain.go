// Package softdomain is a fabric.Domain whose writes are done by the CPU, for the tests' fabrics.
package softdomain

import (
	"fmt"
	"math"
	"sync"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
)

// Domain has regions that Store writes to. The zero value is ready.
type Domain struct {
	// A store holds mu shared, so that revoking waits for those under way.
	mu      sync.RWMutex
	regions map[uint32]*region
	lastKey uint32
	revoked bool
}

type region struct {
	domain *Domain
	key    uint32
	mem    []byte
	access fabric.Access
}

// Limits implements fabric.Domain.
func (d *Domain) Limits() fabric.Limits {
	return fabric.Limits{OnDemand: true, Regions: math.MaxInt32, RegionSize: math.MaxInt64, Pinnable: math.MaxInt64}
}

// Register implements fabric.Domain.
func (d *Domain) Register(mem []byte, access fabric.Access) (fabric.Region, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.revoked {
		return nil, fabric.ErrGone
	}
	if d.regions == nil {
		d.regions = map[uint32]*region{}
	}
	d.lastKey++
	r := &region{d, d.lastKey, mem, access}
	d.regions[r.key] = r
	return r, nil
}

// Revoke implements fabric.Domain.
func (d *Domain) Revoke() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.regions, d.revoked = nil, true
	return nil
}

// Store calls store with the memory that a write names, if it may be written.
// Access to it lasts until store returns, so store must not block.
func (d *Domain) Store(key uint32, addr uint64, length int, store func(mem []byte, access fabric.Access) error) error {
	d.mu.RLock()
	defer d.mu.RUnlock()
	r := d.regions[key]
	if r == nil || addr > uint64(len(r.mem)) || uint64(length) > uint64(len(r.mem))-addr {
		return fmt.Errorf("remote access error: key %#x does not cover %d bytes at %#x", key, length, addr)
	}
	return store(r.mem[addr:addr+uint64(length)], r.access)
}

func (r *region) Key() uint32             { return r.key }
func (r *region) Addr() uint64            { return 0 }
func (r *region) Prefetch(_, _ int) error { return nil }

func (r *region) Close() error {
	r.domain.mu.Lock()
	defer r.domain.mu.Unlock()
	delete(r.domain.regions, r.key)
	return nil
}
