package platform

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"

	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/notify"
)

// qemus are all of the host's QEMUs, whoever has started them. Any process can claim any name and UUID,
// so those prove nothing: a guest goes to the QEMU that listens where its own QEMU has dialled.
type qemus struct{ unmanaged }

func plainGuest(pid proc.PID) Guest {
	return Guest{Name: cmp.Or(commandLine(pid.Arguments()).name(), fmt.Sprint("pid-", pid)), PID: pid}
}

func (*qemus) Outgoing(_ context.Context, pid proc.PID) (Guest, error) {
	if !pid.IsQEMU() {
		return Guest{}, fmt.Errorf("process %d is not a QEMU", pid)
	}
	return plainGuest(pid), nil
}

func (q *qemus) Incoming(_ context.Context, _ string, dialled netip.AddrPort) (Guest, error) {
	s := q.Settings()
	var pid proc.PID
	where := dialled.String()
	if dialled.IsValid() {
		pid = proc.TCPListener(dialled)
	} else {
		where = s.SocketPath(s.Name)
		for _, name := range s.OwnNames {
			pid = cmp.Or(pid, proc.SocketFileOwner(s.SocketPath(name)))
		}
	}
	if !pid.IsQEMU() || !pid.Has("incoming") {
		return Guest{}, fmt.Errorf("no QEMU on %s waits for a migration at %s", s.Name, where)
	}
	return plainGuest(pid), nil
}

func (q *qemus) Socket(g Guest, disks bool) (*UnixListener, error) {
	return q.Settings().ownSocket(g, disks)
}

func (q *qemus) Activity() (now Activity) {
	var guests []Guest
	for _, pid := range proc.All() {
		if !pid.IsQEMU() {
			continue
		}
		if user, known := pid.User(); known {
			guests, now.Users = append(guests, plainGuest(pid)), append(now.Users, user)
		}
	}
	now.Transfers = q.follow(q.onPorts(guests))
	return now
}

func (*qemus) Watch(ctx context.Context, changed func()) {
	for ; ctx.Err() == nil; _ = notify.Sleep(ctx, pollInterval) {
		changed()
	}
}
