package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/advice"
	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/daemon/redirect"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/platform"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/source"
)

// This file accounts for the migrations that the daemon does not carry. Each gets one row, as refused
// or as bypassed, and one that the guard could not see is stopped here.

const (
	firstLook, slowestLook = 25 * time.Millisecond, time.Second
	// settleTime lets the guard's notice arrive, and a QEMU exit, after the platform has ended a job.
	settleTime = 500 * time.Millisecond
)

// oversee looks at a transfer until its memory has come to the daemon, or the platform has ended it.
func (d *Daemon) oversee(t *transfer) {
	defer close(t.concluded)
	qemu := t.PID.Open()
	defer qemu.Close()
	for interval := firstLook; notify.Sleep(t.job, interval) == nil; interval = min(interval+interval/4, slowestLook) {
		now := d.transfers.snapshot(t)
		if now.memory || now.recorded {
			d.refresh(false) // root need not be held any more
			break
		}
		switch {
		case t.Incoming && d.keepOut(t):
			interval = firstLook // the source may connect at any time, and a small guest crosses in a tenth of a second
		case t.Incoming:
			d.lookAtIncoming(t, now)
		case now.stage.Performing || now.stage.Tunnelled:
			d.lookAtOutgoing(t, now)
		default:
			interval = firstLook
		}
	}
	<-t.job.Done()
	if notify.Sleep(d.serving, settleTime) == nil {
		d.conclude(t, qemu != nil && qemu.Died() != t.Incoming)
	}
}

// lookAtOutgoing goes by the platform's count of what has been sent.
func (d *Daemon) lookAtOutgoing(t *transfer, now transfer) {
	s, job := d.settings.Load(), d.platform.Progress(t.job, t.Guest, now.stage)
	if !now.stage.Tunnelled || job.Encrypted {
		now = d.transfers.snapshot(t)
		if t.Recovers && t.sentEarlier == 0 {
			t.sentEarlier = job.Sent
		}
		isPast := job.Sent > t.sentEarlier && now.way == nil && !now.memory || job.DiskSent > 0 && !now.disks
		// A QEMU writes to one of the daemon's sockets before the daemon knows whose connection that is.
		if !isPast || job.DiskSent == 0 && t.PID.IsClientOf(proc.PID(os.Getpid())) {
			return
		}
	}
	// Without jobs, the guard alone can tell QEMU's TLS from a stream in the clear.
	stopped := s.Redirect && s.RequireEncryption && !job.Encrypted && d.platform.HasJobs()
	if stopped && d.platform.Abort(t.job, t.Guest) != nil {
		return // the next look tries again, or the job's end tells how it went
	}
	d.recordBypassed(t, job.Encrypted, stopped)
}

// lookAtIncoming stops a migration by cutting its connections. libvirt then fails the migration
// in its usual way, whereas to destroy the domain could lose a guest that has arrived meanwhile.
func (d *Daemon) lookAtIncoming(t *transfer, now transfer) {
	s, bypasses := d.settings.Load(), d.bypassesInUse(t)
	if len(bypasses) == 0 || !now.stage.Known {
		return
	}
	socket, err := d.platform.Socket(t.Guest, false)
	bySocket := err == nil
	if bySocket {
		socket.Close()
	}
	stopped := s.RequireEncryption && !now.stage.TLS && !t.Recovers && (s.Redirect || bySocket)
	d.transfers.update(func() {
		if t.peer = bypasses[0].Remote.Addr().String(); bySocket {
			t.cause = errDisksInClear
		}
	})
	for _, b := range bypasses {
		if stopped {
			_ = t.PID.Cut(b.Socket) // it may have closed by itself
		}
	}
	d.recordBypassed(t, now.stage.TLS, stopped)
}

// keepOut says whether this host refuses the guest, as a cordoned one does. It then stops a migration
// that is coming past the daemons.
func (d *Daemon) keepOut(t *transfer) bool {
	cause := d.refusesGuest(d.settings.Load(), t)
	if cause == nil {
		return false
	}
	for _, b := range d.bypassesInUse(t) {
		if t.PID.Cut(b.Socket) == nil {
			d.transfers.update(func() { t.peer, t.cause = b.Remote.Addr().String(), cause })
		}
	}
	return true
}

// bypassesInUse returns the connections that are a disk's past its handshake, or a main channel that QEMU has
// answered. It leaves out one that the guard has reset, and a multifd channel, which must not
// be cut before the main one.
func (d *Daemon) bypassesInUse(t *transfer) []platform.Bypass {
	const nbdHandshake = 256
	bypasses, _ := platform.Bypasses(t.job, d.platform, t.Guest)
	return slices.DeleteFunc(bypasses, func(b platform.Bypass) bool {
		sent, received := t.PID.Traffic(b.Socket)
		return sent == 0 || b.Disks && received <= nbdHandshake
	})
}

// noteReset takes the guard's notice. It does not tell whose the connection was, so a transfer
// takes the notice for its own only once the platform has given that transfer up.
func (d *Daemon) noteReset(r redirect.Refusal) {
	seen := &sighting{among: d.refresh(r.Incoming), from: r.From, peer: r.To.Addr().String()}
	seen.cause = advice.With(fmt.Errorf("its connection to %v was not held for the daemon", r.To),
		"migrate again; if that port is a chosen one, add it to redirect-ports or leave the choice to libvirt")
	if r.Incoming {
		seen.peer = r.From.Addr().String()
		seen.cause = advice.With(errors.New("the source has not carried it"), "run `qrdma-proxy status` and `qrdma-proxy doctor` on %s", seen.peer)
	}
	ts := &d.transfers
	ts.update(func() {
		isSame := func(other *sighting) bool { return other.from == r.From }
		if i := slices.IndexFunc(ts.unanswered, isSame); i >= 0 {
			seen = ts.unanswered[i]
		}
		if len(seen.among) > 0 && !slices.ContainsFunc(ts.reset, isSame) {
			ts.reset = append(ts.reset, seen)
		}
	})
	if len(seen.among) == 0 {
		d.refuse(d.newLive(nil, report.NewID(), roleOf(r.Incoming), seen.peer, platform.Guest{}), d.unknownMigration(r))
	}
}

// unknownMigration is the cause of a reset that belongs to no transfer.
func (d *Daemon) unknownMigration(r redirect.Refusal) error {
	s := d.settings.Load()
	if s.Platform == config.QEMU {
		return advice.With(fmt.Errorf("a QEMU would have crossed in the clear, from %v to %v", r.From, r.To),
			"migrate it to a port among the redirect-ports, which are %v, or with QEMU's own TLS", s.RedirectPorts)
	}
	return advice.With(fmt.Errorf("a QEMU that %s is not migrating would have crossed in the clear, from %v to %v", s.Platform, r.From, r.To),
		"migrate it with `qrdma-proxy send` and `receive`, or with QEMU's own TLS")
}

// sightingOf returns the one of a list that is most likely a transfer's. The caller holds the mutex.
func sightingOf(t *transfer, list []*sighting) (best *sighting) {
	for _, s := range list {
		if slices.Contains(s.among, t) && (best == nil || len(s.among) <= len(best.among)) {
			best = s
		}
	}
	return best
}

// conclude gives a row to a transfer that the platform has ended, if it needs one and has none yet.
func (d *Daemon) conclude(t *transfer, moved bool) {
	ts := &d.transfers
	var now transfer
	var reset *sighting
	ts.update(func() { now, reset, moved = *t, sightingOf(t, ts.reset), moved && !ts.isUnsettled(t) })
	switch {
	case now.memory:
	case moved && (now.stage.Known && now.stage.Performing || t.Incoming):
		d.recordBypassed(t, now.stage.Encrypted(), false)
	case reset != nil:
		d.recordRefusal(t, reset.peer, cmp.Or(now.cause, reset.cause))
	case now.cause != nil:
		d.recordRefusal(t, now.peer, now.cause)
	}
	ts.update(func() {
		for _, list := range []*[]*sighting{&ts.reset, &ts.unanswered} {
			*list = slices.DeleteFunc(*list, func(s *sighting) bool {
				s.among = slices.DeleteFunc(slices.Clone(s.among), func(other *transfer) bool { return other == t })
				return len(s.among) == 0
			})
		}
	})
}

// rowFor returns nil if the transfer has its row already. libvirt 9.0 can give a recovery up that goes on all the
// same, and takes it up again at its end, so the daemon may have carried it under another transfer or under none.
func (d *Daemon) rowFor(t *transfer, peer string) *live {
	if t.Recovers && d.registry.hasRecovered(t.Transfer) {
		return nil
	}
	recorded := false
	d.transfers.update(func() { recorded, t.recorded = t.recorded, true })
	if recorded {
		return nil
	}
	return d.newLive(t, report.NewID(), roleOf(t.Incoming), peer, t.Guest)
}

func (d *Daemon) recordRefusal(t *transfer, peer string, cause error) {
	if m := d.rowFor(t, peer); m != nil {
		d.refuse(m, fmt.Errorf("the daemons cannot carry it: %w", cause))
	}
}

func (d *Daemon) recordBypassed(t *transfer, encrypted, stopped bool) {
	var now transfer
	d.transfers.update(func() {
		if seen := sightingOf(t, d.transfers.unanswered); seen != nil && t.cause == nil {
			t.peer, t.cause = seen.peer, seen.cause
		}
		now = *t
	})
	s := d.settings.Load()
	cause := now.cause
	switch {
	case now.stage.Tunnelled:
		cause = advice.With(errors.New("libvirt tunnels it through its own connection"), "migrate without --tunnelled")
	case cause != nil:
	case t.Incoming:
		cause = advice.With(errors.New("the source has not carried it"), "run `qrdma-proxy status` and `qrdma-proxy doctor` there")
	case !s.Redirect:
		cause = advice.With(errors.New("the redirect is off, and the migration does not name the daemon's sockets"), "set redirect: true, and reload")
	case now.stage.SSH:
		cause = errors.New("QEMU has connected to ssh before the daemon could take its place")
	default:
		cause = advice.With(errors.New("QEMU has made a connection that the redirect did not see"), "migrate by a tcp: URI, or by none")
	}
	outcome := "QEMU sends it alone"
	if stopped {
		outcome = "it was stopped, since it was crossing in the clear"
	} else if now.stage.SSH {
		outcome = "it goes by ssh"
	}
	// Memory that has come since the look accounts for the migration, and this row must not follow that one's.
	if m := d.rowFor(t, now.peer); m != nil && (stopped || !d.transfers.snapshot(t).memory) {
		d.recordBypass(m, encrypted, fmt.Errorf("%s: %w", outcome, cause))
	}
}

// endWithJob aborts a migration that libvirt has given up. The daemon would not see QEMU hang up while it
// reads nothing, as in an outage or while the migration waits its turn.
func endWithJob(ctx context.Context, m *live, t *transfer) {
	qemu := t.PID.Open()
	defer qemu.Close()
	select {
	case <-ctx.Done():
		return
	case <-t.job.Done():
	}
	if notify.Sleep(ctx, settleTime) != nil {
		return
	}
	switch r := m.tracker.Report(); {
	case r.Waiting:
		m.abort(source.ErrGivenUp)
	case r.OutageMS == 0 || qemu.Died(): // the stream's end tells more
	default:
		m.abort(advice.With(errors.New("libvirt has ended the job while the link was down, as its keepalive does after about 30 s"),
			"mend the link, and migrate again; to outlast longer outages, raise keepalive_count in libvirtd.conf and qemu.conf, and virsh's -K"))
	}
}
