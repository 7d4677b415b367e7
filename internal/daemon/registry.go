package daemon

import (
	"context"
	"slices"

	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/platform"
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
	// transfer is the platform's job, and nil if that has not told of one.
	transfer *transfer
	// copiesDisks means that only its disks have come so far. It does not count towards max-migrations.
	copiesDisks bool
	// recovers means that it resumes a broken postcopy, so a guest is waiting for it.
	recovers bool
	// Set for an outgoing one.
	outgoing *source.Migration
	abort    context.CancelCauseFunc
	// waiting means that it does not count towards max-migrations yet, and deferred that the peer
	// has had no room for it. Both are guarded by the registry's state.
	waiting, deferred bool
}

// newLive returns a migration that the registry does not have yet. If its disks are being copied, it goes on with their report.
func (d *Daemon) newLive(t *transfer, id, role, peer string, domain platform.Guest) *live {
	m := &live{qemu: domain.PID, transfer: t, recovers: domain.Recovers, peer: peer}
	if disks := d.registry.copying(m.qemu, t); disks != nil {
		m.tracker = disks.tracker
	} else {
		m.tracker = report.NewTracker(id, role, peer, domain.Name)
	}
	return m
}

func (m *live) setDowntime(ms *int64) {
	m.tracker.Update(func(r *report.Report) { r.DowntimeMS = ms })
}

// ended says that all that is left to do is to release what the migration holds.
func (m *live) ended() bool { return m.tracker.Report().Status != report.Running }

// totals add up the migrations of one role that have ended.
type totals struct {
	completed, failed, unknown   uint64
	refused, bypassed, cancelled uint64
	direct, relayed, wire        uint64
	unchanged, compressed, disk  uint64
	reconnects, passed           uint64
}

func (t *totals) add(r report.Report) {
	switch {
	case r.OutcomeUnknown:
		t.unknown++
	case r.Status == report.Failed:
		t.failed++
	case r.Status == report.Completed:
		t.completed++
	case r.Status == report.Refused:
		t.refused++
	case r.Status == report.Bypassed:
		t.bypassed++
	case r.Status == report.Cancelled:
		t.cancelled++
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
	relays         int // connections that the daemon only passes on to ssh
	sent, received totals
	draining       bool
}

// endDisk takes one that may not have been admitted. It says whether that was the last of a migration that has no more than disks.
func (r *registry) endDisk(disk *liveDisk) (last bool) {
	r.state.Update(func() {
		r.disks = slices.DeleteFunc(r.disks, func(other *liveDisk) bool { return other == disk })
		r.sum(disk.now().Role).disk += disk.bytes.Load()
		last = slices.Contains(r.live, disk.of) && !slices.ContainsFunc(r.disks, func(other *liveDisk) bool { return other.of == disk.of })
	})
	return last
}

// copying returns the migration of which only disks have come, or nil.
func (r *registry) copying(qemu proc.PID, t *transfer) *live {
	r.state.Lock()
	defer r.state.Unlock()
	if i := slices.IndexFunc(r.live, func(m *live) bool { return m.copiesDisks && m.qemu == qemu && m.transfer == t }); i >= 0 {
		return r.live[i]
	}
	return nil
}

// remove also takes out the entry that a migration's disks have made. The caller holds state.
func (r *registry) remove(m *live) {
	r.live = slices.DeleteFunc(r.live, func(other *live) bool { return other.tracker == m.tracker })
}

// cancel notes that a migration is about to be aborted, only to be started in another way.
func (r *registry) cancel(id string) {
	r.state.Lock()
	defer r.state.Unlock()
	for _, m := range r.live {
		if m.tracker.Report().ID == id {
			m.tracker.Cancelled.Store(true)
		}
	}
}

// sum returns a role's totals. The caller holds state.
func (r *registry) sum(role string) *totals {
	if role == report.Source {
		return &r.sent
	}
	return &r.received
}

func (r *registry) addRelays(n int) { r.state.Update(func() { r.relays += n }) }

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
		r.remove(m)
		r.recent = append(slices.Delete(r.recent, 0, max(0, len(r.recent)+1-maxRecent)), final)
		r.sum(final.Role).add(final)
		r.changes++
	})
}

// awaitEnd returns the last report of an incoming migration, or an empty one. If the migration
// outlasts the time that a question may take, the report says no more than that it is running.
func (r *registry) awaitEnd(ctx context.Context, id string) report.Report {
	ctx, cancel := context.WithTimeout(ctx, controlTimeout)
	defer cancel()
	is := func(one report.Report) bool { return one.ID == id && one.Role == report.Destination }
	r.state.Lock()
	defer r.state.Unlock()
	if r.state.Await(ctx, func() bool {
		return !slices.ContainsFunc(r.live, func(m *live) bool { return is(m.tracker.Report()) })
	}) != nil {
		return report.Report{Status: report.Running}
	}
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

// hasRecovered says whether the daemon is carrying a recovery of a transfer's job, or has completed that job.
func (r *registry) hasRecovered(t platform.Transfer) bool {
	r.state.Lock()
	defer r.state.Unlock()
	return slices.ContainsFunc(r.live, func(m *live) bool { return m.qemu == t.PID && m.recovers }) ||
		slices.ContainsFunc(r.recent, func(one report.Report) bool {
			return one.Guest == t.Name && one.Role == roleOf(t.Incoming) && one.Status == report.Completed && one.Started.After(t.Began)
		})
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
		ended[disk.now().Role].disk += disk.bytes.Load()
	}
	return current, recent, ended
}

func (r *registry) liveDisks() (disks []Disk) {
	r.state.Lock()
	defer r.state.Unlock()
	for _, disk := range r.disks {
		disks = append(disks, disk.now())
	}
	return disks
}

func (r *registry) drain() (remaining int) {
	r.state.Update(func() { r.draining, remaining = true, r.guests() })
	return remaining
}

// guests counts the QEMUs whose memory or disks are being carried. The caller holds state.
func (r *registry) guests() int {
	qemus := map[proc.PID]bool{}
	for _, m := range r.live {
		qemus[m.qemu] = true
	}
	for _, disk := range r.disks {
		qemus[disk.of.qemu] = true
	}
	return len(qemus)
}

func (r *registry) isDraining() bool {
	r.state.Lock()
	defer r.state.Unlock()
	return r.draining
}

func (r *registry) awaitIdle(ctx context.Context) error {
	return r.state.Wait(ctx, func() bool { return len(r.live)+len(r.disks)+r.relays == 0 })
}
