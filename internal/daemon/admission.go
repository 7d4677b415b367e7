package daemon

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/advice"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/platform"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/session"
)

// This file decides what the registry takes, and when.
//
// Only a source makes a migration wait. It gives up its own place while the destination has none, so
// that two full hosts which migrate to each other cannot block each other. QEMU's writes stall
// meanwhile, and the guest runs on.

const (
	maxDisks = 64
	// retryTime is the least between two tries at a peer that has no room.
	retryTime = 200 * time.Millisecond
)

var errDraining = advice.With(errors.New("the daemon is shutting down"), "try again when it is back")

// closedTo says why nothing more of a QEMU is taken. A drain still takes what completes a migration
// that has begun: a recovery, more disks, and the memory that follows them. The caller holds state.
func (r *registry) closedTo(qemu proc.PID, recovers bool) error {
	if r.draining && !recovers && r.disksOf(qemu) == 0 {
		return errDraining
	}
	return nil
}

func (r *registry) disksOf(qemu proc.PID) (n int) {
	for _, disk := range r.disks {
		if disk.of.qemu == qemu {
			n++
		}
	}
	return n
}

// count leaves out the migrations that are on their way out, so that a second try need not wait
// for the first to be cleared away. The caller holds state.
func (r *registry) count(counts func(*live) bool) (n int) {
	for _, m := range r.live {
		if !m.waiting && !m.copiesDisks && counts(m) && !m.ended() {
			n++
		}
	}
	return n
}

// hasRoom is always true for a recovery, since a guest is waiting for it. The caller holds state.
func (r *registry) hasRoom(m *live, limit int) bool {
	return m.recovers || r.count(func(other *live) bool { return other.qemu != m.qemu }) < limit
}

// carries says whether a QEMU is in a migration. The caller holds state.
func (r *registry) carries(qemu proc.PID) bool {
	return r.count(func(m *live) bool { return m.qemu == qemu }) > 0
}

// add admits a migration, or says why not. One that is waiting needs no room yet.
func (r *registry) add(m *live, limit int) error {
	r.state.Lock()
	defer r.state.Unlock()
	if m.outgoing == nil && r.carries(m.qemu) {
		return errors.New("the domain is in another migration")
	}
	if err := r.closedTo(m.qemu, m.recovers); err != nil {
		return err
	}
	if !m.waiting && !r.hasRoom(m, limit) {
		return fmt.Errorf("%w: it carries its max-migrations of %d", session.ErrBusy, limit)
	}
	r.remove(m)
	r.live = append(r.live, m)
	r.changes++
	r.state.Broadcast()
	return nil
}

// wouldCarry says why one more connection of a QEMU would be refused.
func (r *registry) wouldCarry(qemu proc.PID, recovers bool) error {
	r.state.Lock()
	defer r.state.Unlock()
	if r.carries(qemu) {
		return nil
	}
	return r.closedTo(qemu, recovers)
}

// roomFor returns how many migrations a peer may have to this host, those under way included.
func (r *registry) roomFor(peer string, limit int) int {
	r.state.Lock()
	defer r.state.Unlock()
	return max(0, limit-r.count(func(m *live) bool { return m.outgoing != nil || m.peer != peer }))
}

// addDisk admits the copy of a disk, or says why not. The first of a job begins its migration, and the others join that.
func (r *registry) addDisk(disk *liveDisk) (first bool, err error) {
	r.state.Lock()
	defer r.state.Unlock()
	m := disk.of
	if err := r.closedTo(m.qemu, false); err != nil {
		return false, err
	}
	if r.disksOf(m.qemu) >= maxDisks {
		return false, fmt.Errorf("the daemon copies at most %d disks of a domain", maxDisks)
	}
	r.disks = append(r.disks, disk)
	if i := slices.IndexFunc(r.live, func(other *live) bool { return other.qemu == m.qemu && other.transfer == m.transfer }); i >= 0 {
		disk.of = r.live[i]
		return false, nil
	}
	m.tracker.Update(func(now *report.Report) { now.Phase = report.PhaseDisks })
	r.live = append(r.live, m)
	r.changes++
	r.state.Broadcast()
	return true, nil
}

// isNext says whether no earlier migration is owed the place that m would take. One that its peer has
// deferred holds up only those to the same peer. The caller holds state.
func (r *registry) isNext(m *live) bool {
	blocked := map[string]bool{}
	for _, earlier := range r.live[:slices.Index(r.live, m)] {
		if earlier.deferred {
			blocked[earlier.peer] = true
		} else if earlier.waiting && !blocked[earlier.peer] {
			return false
		}
	}
	return !blocked[m.peer]
}

// awaitTurn returns once a waiting migration has a place on this host. limit may change meanwhile.
func (r *registry) awaitTurn(ctx context.Context, m *live, limit func() int, waits func()) (err error) {
	r.state.Lock()
	defer r.state.Unlock()
	ended := r.state.Await(ctx, func() bool {
		if err = r.closedTo(m.qemu, m.recovers); err != nil || m.recovers || r.isNext(m) && r.hasRoom(m, limit()) {
			return true
		}
		waits()
		return false
	})
	m.waiting = ended != nil || err != nil
	r.state.Broadcast()
	return errors.Join(ended, err)
}

// inTurn dials once both hosts have room for a migration.
func (d *Daemon) inTurn(ctx context.Context, m *live, domain platform.Guest, dial func() error) error {
	logged := false
	waitFor := func(host string) {
		reason := fmt.Sprintf("it waits its turn, since %s is at its max-migrations; raise that and reload, or abort the job", host)
		m.tracker.Update(func(r *report.Report) { r.Waiting, r.Advice = true, reason })
		if !logged {
			d.log.Info("migration waits its turn", "migration", m.tracker.Report().ID, "domain", domain.Name, "peer", m.peer, "full", host)
		}
		logged = true
	}
	limit := func() int { return d.settings.Load().MaxMigrations }
	for {
		err := d.registry.awaitTurn(ctx, m, limit, func() {
			full := m.peer
			if !d.registry.hasRoom(m, limit()) {
				full = d.settings.Load().Name
			}
			waitFor(full)
		})
		if err == nil {
			err = dial()
		}
		busy := errors.Is(err, session.ErrBusy)
		d.registry.state.Update(func() { m.waiting, m.deferred = m.waiting || busy, busy })
		switch {
		case err == nil:
			m.tracker.Update(func(r *report.Report) { r.Waiting, r.Advice = false, "" })
			return nil
		case ctx.Err() != nil:
			return err
		case !busy:
			return refusal{err}
		}
		waitFor(m.peer)
		// Two hosts that try each other in step would each find the other's place taken.
		if err := notify.Sleep(ctx, retryTime+rand.N(retryTime)); err != nil {
			return err
		}
	}
}
