package session

import (
	"container/list"
	"context"
	"fmt"
	"sync"
)

// MaxHandshakes bounds the connections that have not yet said who they are.
const MaxHandshakes = 512

var errCrowdedOut = fmt.Errorf("more than %d handshakes are pending, and this one was the oldest", MaxHandshakes)

// pending holds the handshakes that are under way. When it is full the oldest gives
// way: turning away the newest would let idle strangers keep every peer out.
type pending struct {
	mu      sync.Mutex // guards cancels
	cancels list.List  // of context.CancelCauseFunc, the oldest first
}

// add returns the context of a new handshake, and what to call at its end.
func (p *pending) add(ctx context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.cancels.Len() == MaxHandshakes {
		p.cancels.Remove(p.cancels.Front()).(context.CancelCauseFunc)(errCrowdedOut)
	}
	own := p.cancels.PushBack(cancel)
	return ctx, func() {
		cancel(nil)
		p.mu.Lock()
		defer p.mu.Unlock()
		p.cancels.Remove(own)
	}
}
