package daemon

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"

	"github.com/qrdma/qrdma-proxy/internal/advice"
	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/intake"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/platform"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// This file carries the migrations that a platform means to send through ssh. The daemon takes the place
// of ssh's socket at once, since QEMU may connect at any moment. Whatever it cannot carry goes by ssh after all.

// interception is one socket that the daemon has taken over.
type interception struct {
	*platform.Interception
	tunnel   platform.Tunnel
	transfer *transfer
	port     *intake.Port
}

// intercept returns when the transfer has ended.
func (d *Daemon) intercept(t *transfer, tunnel platform.Tunnel) {
	listener, err := tunnel.Intercept()
	if err != nil {
		d.leaveToSSH(t, tunnel, advice.With(err, "let the daemon write to that folder, as the packaged unit does"))
		return
	}
	i := interception{listener, tunnel, t, &intake.Port{Keeper: d.keeper, Dial: intake.Dialer("unix", tunnel.Path)}}
	defer i.port.Wait()
	d.workers.Go(func() {
		d.followTunnel(i)
		<-t.job.Done()
		listener.Restore()
		_ = listener.Close()
	})
	// One at a time, since the port must get a migration's channels in order.
	for {
		conn, err := listener.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			_ = notify.Sleep(t.job, retryTime) // descriptors may come free
			continue
		}
		d.takeFromTunnel(i, conn)
	}
}

// followTunnel gives ssh its socket back if the daemons cannot carry the migration, so that it does not depend on this process.
func (d *Daemon) followTunnel(i interception) {
	for t := i.transfer; !d.transfers.snapshot(t).memory; {
		_, answer, err := d.askAboutTunnel(i)
		if err != nil && !answer.Cordoned && t.job.Err() == nil && !d.transfers.snapshot(t).memory {
			i.Restore()
			d.leaveToSSH(t, i.tunnel, err)
			return
		}
		if notify.Sleep(t.job, askInterval) != nil {
			return
		}
	}
}

func (d *Daemon) takeFromTunnel(i interception, conn *net.UnixConn) {
	switch by, answer, err := d.askAboutTunnel(i); {
	case answer.Cordoned:
		d.recordRefusal(i.transfer, by.peer, err)
		_ = conn.Close()
	case err != nil:
		d.leaveToSSH(i.transfer, i.tunnel, err)
		d.registry.addRelays(1) // a drain waits for it, since QEMU may say completed while bytes are on their way through
		d.workers.Go(func() {
			defer d.registry.addRelays(-1)
			relay(d.migrations, conn, i.DialSSH)
		})
	case i.tunnel.Disks:
		d.workers.Go(func() { d.sendDisk(by, conn) })
	default:
		i.port.Add(d.migrations, conn, func(in intake.Channel) bool { return d.take(d.migrations, by, in) })
	}
}

// askAboutTunnel asks the daemon at the address that ssh has dialled, and says why the migration cannot be carried.
func (d *Daemon) askAboutTunnel(i interception) (by way, answer rdmaproto.Answer, err error) {
	s := d.settings.Load()
	peers := config.PeersNamed(s.Others, i.tunnel.Node)
	if len(peers) != 1 {
		return by, answer, advice.With(fmt.Errorf("the node %q %w", i.tunnel.Node, errUnlisted), "add it to peers, or remove that key, and reload")
	}
	by = way{peer: peers[0].Name, port: i.port, daemon: net.JoinHostPort(i.tunnel.Host, peers[0].Port())}
	if err := d.registry.wouldCarry(i.transfer.PID, false); err != nil {
		return by, answer, err
	}
	settings := s.client(peers[0].Address)
	settings.Dial = dialWithin(connectTime)
	answer, err = ask(i.transfer.job, settings, by.daemon, rdmaproto.Hello{GuestUUID: i.transfer.ID, Awaited: true})
	if err == nil && answer.Listener != rdmaproto.ListenerMigration {
		err = refusalBy(by.peer, answer)
	}
	return by, answer, err
}

func (d *Daemon) leaveToSSH(t *transfer, tunnel platform.Tunnel, cause error) {
	d.transfers.update(func() { t.peer, t.cause = tunnel.Node, cause })
	d.recordBypassed(t, true, false)
}

// relay passes a connection on as it is, until either side closes it.
func relay(ctx context.Context, near *net.UnixConn, dial platform.Dial) {
	defer near.Close()
	far, err := dial(ctx)
	if err != nil {
		return // QEMU tells of the failure
	}
	defer far.Close()
	defer context.AfterFunc(ctx, func() { _, _ = near.Close(), far.Close() })()
	var back sync.WaitGroup
	back.Go(func() {
		_, _ = io.Copy(near, far)
		_ = near.Close()
	})
	_, _ = io.Copy(far, near)
	_ = far.(*net.UnixConn).CloseWrite()
	back.Wait()
}
