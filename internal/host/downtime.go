package host

import (
	"context"
	"log/slog"
	"sync/atomic"
	"time"
)

// RaisedMessage is logged whenever a downtime limit has been raised.
const RaisedMessage = "the guest does not converge, so its downtime limit is raised"

// Downtime raises the downtime limit of a guest that does not converge. The zero value never does.
type Downtime struct {
	// Max is the most that it may set.
	Max time.Duration
	// Raised is told of each limit that QEMU has taken. The migration may well complete right after.
	Raised func(limit time.Duration)

	failed, busy atomic.Bool
}

// Raise says whether the limit can go higher for a guest that needs that much, and if so has it
// raised through start. QEMU may take long to answer, so only one change is under way at a time.
func (d *Downtime) Raise(qemu Outgoing, needed time.Duration, log *slog.Logger, start func(func(context.Context) error)) (possible bool) {
	limit := min(needed, d.Max)
	if d.failed.Load() || limit <= qemu.Status().Limits.Downtime {
		return false
	}
	if d.busy.Swap(true) {
		return true
	}
	start(func(ctx context.Context) error {
		defer d.busy.Store(false)
		raised, err := qemu.RaiseDowntime(ctx, limit)
		if raised {
			d.Raised(limit)
			log.Warn(RaisedMessage, "downtime_limit_ms", limit.Milliseconds(), "downtime_needed_ms", needed.Milliseconds())
		} else if err != nil && ctx.Err() == nil {
			d.failed.Store(true)
			log.Warn("cannot raise the downtime limit", "cause", err)
		}
		return nil // the migration goes on as it was
	})
	return true
}
