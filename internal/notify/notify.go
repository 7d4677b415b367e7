// Package notify has waits that can be cancelled.
package notify

import (
	"context"
	"slices"
	"sync"
	"time"
)

// Cond is a mutex with a way to wait for the state that it guards to change. The
// zero value is ready.
type Cond struct {
	sync.Mutex
	waiters []chan struct{}
	spare   []chan struct{} // waiting happens for every batch, so it must not allocate
}

// Broadcast wakes all waiters. The caller holds the lock.
func (c *Cond) Broadcast() {
	for _, w := range c.waiters {
		w <- struct{}{}
	}
	c.waiters = c.waiters[:0]
}

// Await returns when ready is true, or with the cause when ctx ends first. The
// caller holds the lock, which is released while waiting.
func (c *Cond) Await(ctx context.Context, ready func() bool) error {
	for !ready() {
		var wakeup chan struct{}
		if last := len(c.spare) - 1; last >= 0 {
			wakeup, c.spare = c.spare[last], c.spare[:last]
		} else {
			wakeup = make(chan struct{}, 1)
		}
		c.waiters = append(c.waiters, wakeup)
		c.Unlock()
		select {
		case <-wakeup:
			c.Lock()
			c.spare = append(c.spare, wakeup)
		case <-ctx.Done():
			c.Lock()
			// The channel is not reused, since a broadcast may have filled it meanwhile.
			c.waiters = slices.DeleteFunc(c.waiters, func(w chan struct{}) bool { return w == wakeup })
			return context.Cause(ctx)
		}
	}
	return nil
}

// Wait is Await for a caller that does not hold the lock.
func (c *Cond) Wait(ctx context.Context, ready func() bool) error {
	c.Lock()
	defer c.Unlock()
	return c.Await(ctx, ready)
}

// Update runs change under the lock, and wakes all waiters.
func (c *Cond) Update(change func()) {
	c.Lock()
	defer c.Unlock()
	change()
	c.Broadcast()
}

// Join returns a context that ends with either parent, and with its cause.
func Join(first, second context.Context) (context.Context, context.CancelCauseFunc) {
	ctx, cancel := context.WithCancelCause(first)
	stop := context.AfterFunc(second, func() { cancel(context.Cause(second)) })
	return ctx, func(cause error) {
		stop()
		cancel(cause)
	}
}

// Sleep waits for d, or returns the cause when ctx ends first.
func Sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// Tick is Sleep until the clock's next multiple of d. Periodic work that waits so
// shares its wake-ups.
func Tick(ctx context.Context, d time.Duration) error {
	now := time.Now()
	return Sleep(ctx, now.Truncate(d).Add(d).Sub(now))
}
