package lane

import (
	"context"
	"sync"

	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"github.com/qrdma/qrdma-proxy/internal/notify"
)

// Cap limits the bytes a second of the migrations that share it. The zero value is no limit.
type Cap struct {
	mu      sync.Mutex    // guards the fields below
	limiter *rate.Limiter // nil for no limit
	// current ends with that limiter, which wakes those who wait for it.
	current context.Context
	replace context.CancelFunc
}

// Set changes the limit at once. 0 is none.
func (c *Cap) Set(bytesPerSecond uint64) {
	// The burst lasts 10 ms, so a timer that is late loses nothing.
	const minBurst, burstsPerSecond = 64 << 10, 100
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.limiter != nil {
		if c.limiter.Limit() == rate.Limit(bytesPerSecond) {
			return
		}
		c.replace()
		c.limiter = nil
	}
	if bytesPerSecond > 0 {
		c.limiter = rate.NewLimiter(rate.Limit(bytesPerSecond), int(max(minBurst, min(bytesPerSecond/burstsPerSecond, 1<<30))))
		c.current, c.replace = context.WithCancel(context.Background())
	}
}

func (c *Cap) get() (*rate.Limiter, context.Context) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.limiter, c.current
}

// Share is one migration's claim on a cap. Each share waits for one portion at a time, and all
// portions are alike. So migrations get equal parts, however many lanes each has, and what
// one leaves unused goes to the others.
type Share struct {
	cap    *Cap
	turn   *semaphore.Weighted
	credit int // bytes that are paid for; belongs to whoever has the turn
}

// Share returns a new claim.
func (c *Cap) Share() *Share { return &Share{cap: c, turn: semaphore.NewWeighted(1)} }

func (s *Share) limits() bool {
	limiter, _ := s.cap.get()
	return limiter != nil
}

// Take waits until n more bytes may cross, and says whether it has had to.
func (s *Share) Take(ctx context.Context, n int) (waited bool, err error) {
	if !s.limits() {
		return false, nil
	}
	if s.turn.Acquire(ctx, 1) != nil {
		return false, context.Cause(ctx)
	}
	defer s.turn.Release(1)
	for s.credit < n {
		limiter, current := s.cap.get()
		if limiter == nil {
			return waited, nil
		}
		portion := limiter.Burst() / 4
		waited = waited || limiter.Tokens() < float64(portion)
		// current comes first, since WaitN would not wait under a deadline of ctx.
		waiting, cancel := notify.Join(current, ctx)
		err := limiter.WaitN(waiting, portion)
		cancel(nil)
		if ctx.Err() != nil {
			return waited, context.Cause(ctx)
		} else if err == nil {
			s.credit += portion
		}
	}
	s.credit -= n
	return waited, nil
}
