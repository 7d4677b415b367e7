package daemon

import (
	"context"
	"net/netip"
	"slices"
	"sync"

	"github.com/qrdma/qrdma-proxy/internal/daemon/redirect"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/platform"
	"github.com/qrdma/qrdma-proxy/internal/report"
)

// transfer is one of the platform's migrations, and what the daemon has had to do with it.
type transfer struct {
	platform.Transfer
	user uint32
	// afterCordon means that the host was cordoned when the daemon first saw it.
	afterCordon bool
	// job ends when the platform's does.
	job context.Context
	end context.CancelFunc
	// concluded is closed once it has any row that it is to get as a refusal or a bypass.
	concluded chan struct{}

	// sentEarlier is the platform's count at the first look at a recovery, which has what the broken attempts sent. Only oversee uses it.
	sentEarlier uint64

	// The rest is guarded by the mutex of transfers.
	stage platform.Stage
	// memory and disks say what has come to the daemon, which then accounts for it.
	memory, disks bool
	// recorded means that it has its row as a refusal or a bypass.
	recorded bool
	// intercepted has the paths of the tunnels that the daemon has seen to.
	intercepted []string
	// way is that of its channels, once one has been redirected.
	way *way
	// cause is why the daemon has not carried a connection to peer, if that is known.
	peer  string
	cause error
}

func roleOf(incoming bool) string {
	if incoming {
		return report.Destination
	}
	return report.Source
}

// transfers follows all of the platform's migrations, so that one which goes past the daemon is known.
type transfers struct {
	mu  sync.Mutex // guards the fields below
	all map[platform.Transfer]*transfer
	// broken are the QEMUs that wait for a recovery.
	broken []proc.PID
	// unanswered are the connections that were passed for lack of an answer, and reset those that the guard has ended.
	unanswered, reset []*sighting
}

// sighting is a connection that may be of any of some transfers.
type sighting struct {
	among []*transfer
	from  netip.AddrPort
	peer  string
	cause error
}

func (ts *transfers) update(change func()) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	change()
}

// snapshot returns a copy of a transfer as it stands.
func (ts *transfers) snapshot(t *transfer) (now transfer) {
	ts.update(func() { now = *t })
	return now
}

// stageOf takes nil for a migration of which the platform has not told.
func (ts *transfers) stageOf(t *transfer) (stage platform.Stage) {
	if t != nil {
		ts.update(func() { stage = t.stage })
	}
	return stage
}

// wayOf returns the way of a transfer's channels, if they are redirected from an address.
func (ts *transfers) wayOf(t *transfer, dialled netip.AddrPort) (by way, carried bool) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	if t.way == nil || t.way.dialled != withoutZone(dialled) {
		return by, false
	}
	return *t.way, true
}

func withoutZone(addr netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(addr.Addr().WithZone(""), addr.Port())
}

func (ts *transfers) notePassed(among []*transfer, from netip.AddrPort, peer string, cause error) {
	ts.update(func() { ts.unanswered = append(ts.unanswered, &sighting{among, from, peer, cause}) })
}

// refresh reads what the platform is doing by now, and returns the transfers in one direction.
func (d *Daemon) refresh(incoming bool) (current []*transfer) {
	ts := &d.transfers
	ts.mu.Lock()
	defer ts.mu.Unlock()
	now := d.platform.Activity()
	next := map[platform.Transfer]*transfer{}
	var migrating []uint32
	for key, stage := range now.Transfers {
		t := ts.all[key]
		if t == nil && d.serving.Err() != nil {
			continue
		} else if t == nil {
			t = &transfer{Transfer: key, afterCordon: d.cordon.isSet(), concluded: make(chan struct{})}
			t.user, _ = key.PID.User()
			t.job, t.end = context.WithCancel(d.serving)
			d.workers.Go(func() { d.oversee(t) })
		}
		t.stage, next[key] = stage, t
		if t.Incoming == incoming {
			current = append(current, t)
		}
		if t.Incoming {
			continue
		}
		d.interceptNew(t, now.Tunnels[t.PID])
		if d.platform.HasJobs() {
			migrating = append(migrating, t.user)
		}
		if d.platform.HasJobs() && !t.memory && !t.recorded { // libvirt, as root, has yet to make its connection
			migrating = append(migrating, 0)
		}
	}
	for key, t := range ts.all {
		if next[key] == nil {
			t.end()
		}
	}
	ts.all, ts.broken = next, now.Broken
	if r := d.redirect.Load(); r != nil {
		if len(now.Splitting) > 0 {
			now.Splitting = append(now.Splitting, 0)
		}
		set := func(users []uint32) []uint32 { return slices.Compact(slices.Sorted(slices.Values(users))) }
		r.Follow(redirect.Users{OfDomains: set(now.Users), Migrating: set(migrating), Splitting: set(now.Splitting)})
	}
	return current
}

// interceptNew takes the tunnels that a transfer has not had before. The caller holds the mutex.
func (d *Daemon) interceptNew(t *transfer, tunnels []platform.Tunnel) {
	for _, tunnel := range tunnels {
		t.peer = tunnel.Node
		if d.settings.Load().Redirect && t.job.Err() == nil && !slices.Contains(t.intercepted, tunnel.Path) {
			t.intercepted = append(t.intercepted, tunnel.Path)
			d.workers.Go(func() { d.intercept(t, tunnel) })
		}
	}
}

// find returns a QEMU's transfer, or nil. A guest that has just arrived may be leaving already, and then the later one counts.
func (d *Daemon) find(qemu proc.PID) (found *transfer) {
	d.refresh(false)
	d.transfers.mu.Lock()
	defer d.transfers.mu.Unlock()
	for _, t := range d.transfers.all {
		if t.PID == qemu && (found == nil || t.Began.After(found.Began)) {
			found = t
		}
	}
	return found
}

// isUnsettled says whether a transfer's job has gone on, as a broken postcopy or as another recovery. The caller holds the mutex.
func (ts *transfers) isUnsettled(t *transfer) bool {
	for key := range ts.all {
		if key.PID == t.PID && key.Began.Equal(t.Began) {
			return true
		}
	}
	return slices.Contains(ts.broken, t.PID)
}

// claim notes that a QEMU's memory has come to the daemon, and returns its transfer or nil.
func (d *Daemon) claim(qemu proc.PID) *transfer {
	t := d.find(qemu)
	if t != nil {
		d.transfers.update(func() { t.memory = true })
	}
	return t
}

// claimDisks is claim for one of its disks.
func (d *Daemon) claimDisks(qemu proc.PID) *transfer {
	t := d.find(qemu)
	if t != nil {
		d.transfers.update(func() { t.disks = true })
	}
	return t
}
