package daemon

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/host/virt"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/source"
)

// maxRecent is how many ended migrations the status shows.
const maxRecent = 64

// live is a migration under way.
type live struct {
	qemu    proc.PID
	peer    string
	tracker *report.Tracker
	// recovers means that it resumes a broken postcopy, so a guest is waiting for it.
	recovers bool
	// Set for an outgoing one.
	outgoing *source.Migration
	abort    context.CancelCauseFunc
}

func newLive(id, role, peer string, domain virt.Domain) *live {
	return &live{qemu: domain.PID, tracker: report.NewTracker(id, role, peer, domain.Name), recovers: domain.Phase == virt.Postcopy, peer: peer}
}

// ended says that all that is left to do is to release what the migration holds.
func (m *live) ended() bool { return m.tracker.Report().Status != report.Running }

// totals add up the migrations of one role that have ended.
type totals struct {
	completed, failed, unknown uint64
	direct, relayed, wire      uint64
	reconnects                 uint64
}

func (t *totals) add(r report.Report) {
	switch {
	case r.OutcomeUnknown:
		t.unknown++
	case r.Status == report.Failed:
		t.failed++
	case r.Status == report.Completed:
		t.completed++
	}
	t.direct, t.relayed, t.wire = t.direct+r.BytesDirect, t.relayed+r.BytesRelayed, t.wire+r.BytesWire
	t.reconnects += uint64(r.Reconnects)
}

// registry knows the daemon's migrations. The zero value is ready.
type registry struct {
	state    notify.Cond // guards the fields below
	live     []*live
	recent   []report.Report // the oldest first
	ended    map[string]totals
	draining bool
}

var errDraining = errors.New("the daemon is shutting down; try again when it is back")

// add admits a migration, or says why not. Those that are on their way out do not
// count, so a second try need not wait for the first to be cleared away.
func (r *registry) add(m *live, limit int) error {
	r.state.Lock()
	defer r.state.Unlock()
	if r.draining && !m.recovers {
		return errDraining
	}
	var others int
	for _, other := range r.live {
		switch {
		case other.ended():
		case other.qemu != m.qemu:
			others++
		case m.outgoing == nil:
			return errors.New("the domain is in another migration")
		}
	}
	if others >= limit && !m.recovers {
		return fmt.Errorf("the daemon is at its limit of %d migrations at once; wait for one to end, or raise max-migrations", limit)
	}
	r.live = append(r.live, m)
	r.state.Broadcast()
	return nil
}

// end records a migration that has ended, or that was refused.
func (r *registry) end(m *live, final report.Report) {
	r.state.Update(func() {
		r.live = slices.DeleteFunc(r.live, func(other *live) bool { return other == m })
		r.recent = append(slices.Delete(r.recent, 0, max(0, len(r.recent)+1-maxRecent)), final)
		if r.ended == nil {
			r.ended = map[string]totals{}
		}
		sum := r.ended[final.Role]
		sum.add(final)
		r.ended[final.Role] = sum
	})
}

// outgoing returns the latest migration of a QEMU to a peer, or nil.
func (r *registry) outgoing(qemu proc.PID, peer string) *live {
	r.state.Lock()
	defer r.state.Unlock()
	for _, m := range slices.Backward(r.live) {
		if m.outgoing != nil && m.qemu == qemu && m.peer == peer {
			return m
		}
	}
	return nil
}

// reports returns the live migrations, then the recent ones from the newest, and
// the totals of those that have ended.
func (r *registry) reports() (current, recent []report.Report, ended map[string]totals) {
	r.state.Lock()
	defer r.state.Unlock()
	for _, m := range r.live {
		now := m.tracker.Report()
		now.Status, now.Error, now.OutcomeUnknown = report.Running, "", false // end has the last word
		current = append(current, now)
	}
	recent = slices.Clone(r.recent)
	slices.Reverse(recent)
	return current, recent, map[string]totals{report.Source: r.ended[report.Source], report.Destination: r.ended[report.Destination]}
}

func (r *registry) drain() (remaining int) {
	r.state.Update(func() { r.draining, remaining = true, len(r.live) })
	return remaining
}

func (r *registry) isDraining() bool {
	r.state.Lock()
	defer r.state.Unlock()
	return r.draining
}

func (r *registry) awaitIdle(ctx context.Context) error {
	return r.state.Wait(ctx, func() bool { return len(r.live) == 0 })
}
