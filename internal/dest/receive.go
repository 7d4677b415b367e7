package dest

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"sync/atomic"

	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/placement"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/qmp"
)

// Receiver takes one migration.
type Receiver struct {
	Session session.Config
	// Target is asked when the source has come.
	Target  func() Target
	Tracker *report.Tracker
	Log     *slog.Logger
}

// Run serves listener until one migration has ended, and closes it.
func (r Receiver) Run(ctx context.Context, listener net.Listener) error {
	var budget placement.Budget
	var taken atomic.Bool
	var result error
	server := session.Server{Config: func() session.Config { return r.Session }, Log: r.Log}
	server.Admit = func(_ context.Context, s *session.Destination) (session.Handler, error) {
		if s.Hello.Check {
			return NewCheck(s, &budget), nil
		}
		if taken.Swap(true) {
			return nil, errors.New("it is taking another migration already")
		}
		r.Tracker.Restart(s.Hello.ID, s.Hello.Host)
		m := New(s, Options{Target: r.Target(), Budget: &budget, Tracker: r.Tracker, Ended: func(err error) {
			result = err
			_ = listener.Close()
		}})
		if !m.held {
			r.Log.Warn("the destination QEMU has no -S, so nothing holds it back: a failure at the last moment could leave the guest running on both hosts")
		}
		return m, nil
	}
	defer context.AfterFunc(ctx, func() {
		if !taken.Swap(true) {
			result = context.Cause(ctx)
			_ = listener.Close()
		}
	})()
	server.Serve(ctx, listener)
	r.Tracker.End(result)
	return result
}

// Managed returns the target for a QEMU that was started with -incoming defer.
func Managed(ctx context.Context, socket string) (target Target, release func(), err error) {
	target.PID = proc.UnixListener(socket)
	monitor, err := qmp.Dial(ctx, socket)
	if err != nil {
		return target, nil, err
	}
	var dir string
	if target.Incoming, err = monitor.Incoming(ctx); err == nil {
		dir, err = target.PID.PrivateDir()
	}
	if err != nil {
		monitor.Close()
		return target, nil, err
	}
	path := filepath.Join(dir, "sock")
	target.URI, target.Dial = "unix:"+path, dialer("unix", path)
	return target, func() {
		monitor.Close()
		_ = os.RemoveAll(dir)
	}, nil
}

// Listening returns the target for a QEMU that listens on a unix or tcp address.
func Listening(network, address string) Target {
	target := Target{Dial: dialer(network, address)}
	if network == "unix" {
		target.PID = proc.SocketFileOwner(address)
	} else if addr, err := net.ResolveTCPAddr(network, address); err == nil && isLocal(addr.AddrPort().Addr()) {
		target.PID = proc.TCPListener(addr.AddrPort())
	}
	return target
}

func isLocal(addr netip.Addr) bool {
	conn, err := net.ListenPacket("udp", fmt.Sprint(netip.AddrPortFrom(addr, 0)))
	return err == nil && conn.Close() == nil
}

func dialer(network, address string) func(context.Context) (net.Conn, error) {
	return func(ctx context.Context) (net.Conn, error) { return new(net.Dialer).DialContext(ctx, network, address) }
}
