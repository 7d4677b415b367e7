package placement

import (
	"sync"

	"github.com/qrdma/qrdma-proxy/internal/fabric/memlock"
)

// Budget counts the guest memory that all of a process's migrations have pinned.
// The zero value is ready.
type Budget struct {
	mu   sync.Mutex
	used uint64
}

// Used returns the bytes pinned now.
func (b *Budget) Used() uint64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.used
}

// limit returns the most that may be pinned in all, and what sets that.
func (b *Budget) limit(configured *uint64, pinnable uint64) (uint64, string) {
	allowed := min(b.Used()+pinnable, memlock.Unlimited)
	if configured != nil && *configured <= allowed {
		return *configured, "max-pinned"
	}
	return allowed, "the locked-memory limit"
}

// take claims n bytes if the total stays within limit. It never waits.
func (b *Budget) take(n, limit uint64) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.used > limit || n > limit-b.used {
		return false
	}
	b.used += n
	return true
}

func (b *Budget) give(n uint64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.used -= n
}
