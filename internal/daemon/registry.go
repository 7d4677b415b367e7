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

const (
	// maxRecent is how many ended migrations the status shows.
	maxRecent = 64
	maxDisks  = 64
)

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

func (m *live) setDowntime(ms *int64) {
	m.tracker.Update(func(r *report.Report) { r.DowntimeMS = ms })
}

// ended says that all that is left to do is to release what the migration holds.
func (m *live) ended() bool { return m.tracker.Report().Status != report.Running }

// totals add up the migrations of one role that have ended.
type totals struct {
	completed, failed, unknown  uint64
	direct, relayed, wire       uint64
	unchanged, compressed, disk uint64
	reconnects, passed          uint64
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
	t.unchanged, t.compressed = t.unchanged+r.BytesUnchanged, t.compressed+r.BytesSavedByCompression
	t.reconnects += uint64(r.Reconnects)
}

// registry knows the daemon's migrations. The zero value is ready.
type registry struct {
	state          notify.Cond // guards the fields below
	live           []*live
	recent         []report.Report // the oldest first
	changes        int             // to those two
	disks          []*liveDisk
	held           int
	sent, received totals
	draining       bool
}

var errDraining = errors.New("the daemon is shutting down; try again when it is back")

// add admits a migration, or says why not.
func (r *registry) add(m *live, limit int) error {
	r.state.Lock()
	defer r.state.Unlock()
	if m.outgoing == nil && r.has(m.qemu) {
		return errors.New("the domain is in another migration")
	}
	if err := r.refusal(m.qemu, limit); err != nil && !m.recovers {
		return err
	}
	r.live = append(r.live, m)
	r.changes++
	r.state.Broadcast()
	return nil
}

// has says whether a QEMU is in a migration. The caller holds state.
func (r *registry) has(qemu proc.PID) bool {
	return slices.ContainsFunc(r.live, func(m *live) bool { return m.qemu == qemu && !m.ended() })
}

// refusal says why there is no room for a QEMU's migration. Those that are on their way out do not
// count, so a second try need not wait for the first to be cleared away. The caller holds state.
func (r *registry) refusal(qemu proc.PID, limit int) error {
	if r.draining {
		return errDraining
	}
	if r.count(func(m *live) bool { return m.qemu != qemu }) >= limit {
		return fmt.Errorf("the daemon is at its limit of %d migrations at once; wait for one to end, or raise max-migrations", limit)
	}
	return nil
}

func (r *registry) count(counts func(*live) bool) (n int) {
	for _, m := range r.live {
		if counts(m) && !m.ended() {
			n++
		}
	}
	return n
}

// wouldCarry says why one more connection for an incoming domain would be refused.
func (r *registry) wouldCarry(domain virt.Domain, limit int) error {
	r.state.Lock()
	defer r.state.Unlock()
	if domain.Phase == virt.Postcopy || r.has(domain.PID) {
		return nil
	}
	return r.refusal(domain.PID, limit)
}

// roomFor returns how many migrations a peer may have to this host, those under way included.
func (r *registry) roomFor(peer string, limit int) int {
	r.state.Lock()
	defer r.state.Unlock()
	return max(0, limit-r.count(func(m *live) bool { return m.outgoing != nil || m.peer != peer }))
}

func (r *registry) sendsTo(peer string) bool {
	r.state.Lock()
	defer r.state.Unlock()
	return r.count(func(m *live) bool { return m.outgoing != nil && m.peer == peer }) > 0
}

// hold makes a drain wait for a migration that only passes through the daemon.
func (r *registry) hold() (release func()) {
	r.state.Update(func() { r.held++ })
	return func() { r.state.Update(func() { r.held-- }) }
}

// addDisk admits the copy of a disk, or says why not.
func (r *registry) addDisk(disk *liveDisk) error {
	r.state.Lock()
	defer r.state.Unlock()
	ofGuest := slices.DeleteFunc(slices.Clone(r.disks), func(other *liveDisk) bool { return other.Guest != disk.Guest })
	if r.draining {
		return errDraining
	} else if len(ofGuest) >= maxDisks {
		return fmt.Errorf("the daemon copies at most %d disks of a domain", maxDisks)
	}
	r.disks = append(r.disks, disk)
	return nil
}

// endDisk takes one that may not have been admitted.
func (r *registry) endDisk(disk *liveDisk) {
	r.state.Update(func() {
		r.disks = slices.DeleteFunc(r.disks, func(other *liveDisk) bool { return other == disk })
		r.sum(disk.Role).disk += disk.bytes.Load()
	})
}

// sum returns a role's totals. The caller holds state.
func (r *registry) sum(role string) *totals {
	if role == report.Source {
		return &r.sent
	}
	return &r.received
}

func (r *registry) countPassed() { r.state.Update(func() { r.sent.passed++ }) }

// restore takes the reports of an earlier run, the oldest first. They count in no metric.
func (r *registry) restore(earlier []report.Report) { r.state.Update(func() { r.recent = earlier }) }

// awaitChange returns once a migration has begun or ended since the last call with seen.
func (r *registry) awaitChange(ctx context.Context, seen *int) error {
	r.state.Lock()
	defer r.state.Unlock()
	_ = r.state.Await(ctx, func() bool { return r.changes != *seen })
	if r.changes == *seen { // a change that comes with the end of ctx still counts
		return context.Cause(ctx)
	}
	*seen = r.changes
	return nil
}

// end records a migration that has ended, or that was refused.
func (r *registry) end(m *live, final report.Report) {
	r.state.Update(func() {
		r.live = slices.DeleteFunc(r.live, func(other *live) bool { return other == m })
		r.recent = append(slices.Delete(r.recent, 0, max(0, len(r.recent)+1-maxRecent)), final)
		r.sum(final.Role).add(final)
		r.changes++
	})
}

// awaitEnd returns the last report of an incoming migration, or an empty one.
func (r *registry) awaitEnd(ctx context.Context, id string) report.Report {
	is := func(one report.Report) bool { return one.ID == id && one.Role == report.Destination }
	r.state.Lock()
	defer r.state.Unlock()
	_ = r.state.Await(ctx, func() bool {
		return !slices.ContainsFunc(r.live, func(m *live) bool { return is(m.tracker.Report()) })
	})
	if i := slices.IndexFunc(r.recent, is); i >= 0 {
		return r.recent[i]
	}
	return report.Report{}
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
// the totals of those that have ended and of all disks.
func (r *registry) reports() (current, recent []report.Report, ended map[string]*totals) {
	r.state.Lock()
	defer r.state.Unlock()
	for _, m := range r.live {
		now := m.tracker.Report()
		now.Status, now.Error, now.OutcomeUnknown = report.Running, "", false // end has the last word
		current = append(current, now)
	}
	recent = slices.Clone(r.recent)
	slices.Reverse(recent)
	sent, received := r.sent, r.received
	ended = map[string]*totals{report.Source: &sent, report.Destination: &received}
	for _, disk := range r.disks {
		ended[disk.Role].disk += disk.bytes.Load()
	}
	return current, recent, ended
}

func (r *registry) liveDisks() (disks []Disk) {
	r.state.Lock()
	defer r.state.Unlock()
	for _, disk := range r.disks {
		now := disk.Disk
		now.Bytes = disk.bytes.Load()
		disks = append(disks, now)
	}
	return disks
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
	return r.state.Wait(ctx, func() bool { return len(r.live)+len(r.disks)+r.held == 0 })
}
