package daemon

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/advice"
	"github.com/qrdma/qrdma-proxy/internal/daemon/redirect"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/intake"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/stream"
)

// answerTime is how long a host may leave a migration's SYN unanswered. TCP would keep libvirt waiting for two minutes.
const answerTime = 8 * time.Second

// takeOver decides on a connection that the kernel holds. It is a migration's only if a domain
// is leaving this host, if that domain's QEMU or libvirt has made it, and if the peer has that
// same domain waiting at its address. Any other passes. That is safe even where the peer gives no
// answer, since the guard resets a connection that turns out to be a migration in the clear.
func (d *Daemon) takeOver(ctx context.Context, a *redirect.Attempt) {
	s := d.settings.Load()
	owner, leaving := d.ownerOf(a, d.refresh(false))
	if owner == 0 {
		a.Pass()
		return
	}
	// All channels of a migration must go one way, even if the link is down for a moment.
	by, carried := d.transfers.wayOf(leaving[0], a.Dialled)
	answer := rdmaproto.Answer{Listener: rdmaproto.ListenerMigration, GuestUUID: leaving[0].ID}
	var err error
	if !carried || owner != leaving[0].PID {
		by, answer, err = d.askAbout(ctx, s, a.Dialled)
	}
	i := slices.IndexFunc(leaving, func(t *transfer) bool { return t.ID == answer.GuestUUID })
	recovery := slices.IndexFunc(leaving, func(t *transfer) bool { return t.Recovers && d.transfers.stageOf(t).Performing })
	switch {
	case err != nil && recovery >= 0 && owner != leaving[recovery].PID: // the guard could only stall it
		d.giveUp(ctx, a, owner, leaving[recovery], by, err, s.RequireEncryption)
	case err != nil:
		d.transfers.notePassed(leaving, a.From, by.peer, err)
		a.Pass()
	case i < 0 || answer.Listener == rdmaproto.ListenerOther:
		if !d.platform.HasJobs() {
			d.transfers.notePassed(leaving, a.From, by.peer, advice.With(fmt.Errorf("%s knows of no QEMU that waits for this guest at %v", by.peer, a.Dialled),
				"see that both hosts have the same platform and redirect-ports, that the QEMU there listens for the migration before its disks are copied, and that it has no other port in that range"))
		}
		a.Pass()
	default:
		if err := d.carry(ctx, a, owner, leaving[i], by, answer); err != nil && answer.Cordoned {
			d.recordRefusal(leaving[i], by.peer, err)
			a.Refuse(owner)
		} else if err != nil {
			d.giveUp(ctx, a, owner, leaving[i], by, err, s.RequireEncryption || answer.RequiresEncryption)
		}
	}
}

// ownerOf returns the process that has made an attempt, and those of the transfers that it may be for.
// libvirt connects a single channel itself, and only then hands the socket to QEMU.
func (d *Daemon) ownerOf(a *redirect.Attempt, leaving []*transfer) (proc.PID, []*transfer) {
	if len(leaving) == 0 || a.Socket == 0 {
		return 0, nil
	}
	for i, t := range leaving {
		if t.user == a.User && t.PID.Holds(a.Socket) {
			return t.PID, leaving[i : i+1]
		}
	}
	if driver := d.platform.Connector(); driver.Holds(a.Socket) {
		return driver, leaving
	}
	return 0, nil
}

// carry treats a connection as one that QEMU has made to the peer's socket, or says why it cannot.
func (d *Daemon) carry(ctx context.Context, a *redirect.Attempt, owner proc.PID, t *transfer, by way, answer rdmaproto.Answer) error {
	if answer.Listener != rdmaproto.ListenerMigration && answer.Listener != rdmaproto.ListenerDisks {
		return refusalBy(by.peer, answer)
	}
	if err := d.registry.wouldCarry(t.PID, t.Recovers); err != nil {
		return err
	}
	if answer.Listener == rdmaproto.ListenerDisks {
		return a.Carry(ctx, owner, func(conn *redirect.Conn) { d.workers.Go(func() { d.sendDisk(by, conn) }) })
	}
	d.transfers.update(func() { t.way = &by }) // first, since QEMU connects the next channel at once
	err := a.Carry(ctx, owner, func(conn *redirect.Conn) { d.addChannel(t, by, conn) })
	if err != nil {
		d.transfers.update(func() { t.way = nil })
	}
	return err
}

// addChannel must get a main channel before its multifd channels, or the port would decline those.
func (d *Daemon) addChannel(t *transfer, by way, conn *redirect.Conn) {
	d.claim(t.PID)
	writer := sync.OnceValue(func() proc.PID { return proc.Peer(conn) })
	d.redirected.Add(d.migrations, conn, func(in intake.Channel) bool {
		if in.Kind == stream.ChannelMultifd {
			in.PID = writer()
		}
		return d.take(d.migrations, by, in)
	})
}

// giveUp leaves a connection of a migration to plain QEMU, unless that would send a guest in the clear.
func (d *Daemon) giveUp(ctx context.Context, a *redirect.Attempt, owner proc.PID, t *transfer, by way, cause error, required bool) {
	d.transfers.update(func() { t.peer, t.cause = by.peer, cause })
	if !required || d.transfers.stageOf(t).TLS {
		d.registry.countPassed()
		a.Pass()
		if notify.Sleep(ctx, answerTime) != nil || !a.Refuse(owner) {
			return
		}
		cause = fmt.Errorf("%v does not answer QEMU alone, and %w", a.Dialled, cause)
	}
	d.recordRefusal(t, by.peer, cause)
	a.Refuse(owner)
}
