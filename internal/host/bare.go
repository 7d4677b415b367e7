package host

import (
	"context"
	"errors"
	"net"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/intake"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/qmp"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// BareSource is the [Outgoing] of a QEMU that can be neither asked nor told anything.
type BareSource struct{}

func (BareSource) Control() handover.Control          { return handover.Bare }
func (BareSource) Follow(context.Context, Note) error { return nil }
func (BareSource) Status() Status                     { return Status{} }
func (BareSource) Stopped(context.Context) bool       { return false }
func (BareSource) Inspect(context.Context, Note)      {}

func (BareSource) RaiseDowntime(context.Context, time.Duration) (bool, error) {
	return false, errors.ErrUnsupported
}

func (BareSource) Configure(context.Context, string, rdmaproto.Welcome) (qmp.Settings, error) {
	return qmp.Settings{}, nil
}

func (BareSource) Settle(context.Context, handover.Verdict, Note) handover.Event { return settled }

// BareDestination is the [Incoming] of a QEMU that listens already.
type BareDestination struct {
	Known   Traits
	Connect func(context.Context) (net.Conn, error)
}

// Listening returns the QEMU that listens on a unix or tcp address.
func Listening(network, address string) *BareDestination {
	var pid proc.PID
	if network == "unix" {
		pid = proc.SocketFileOwner(address)
	} else if addr, err := net.ResolveTCPAddr(network, address); err == nil && proc.IsLocal(addr.AddrPort().Addr()) {
		pid = proc.TCPListener(addr.AddrPort())
	}
	return &BareDestination{Traits{PID: pid, Held: pid.Has("S")}, intake.Dialer(network, address)}
}

func (d *BareDestination) Traits() Traits                                        { return d.Known }
func (d *BareDestination) Dial(ctx context.Context) (net.Conn, error)            { return d.Connect(ctx) }
func (*BareDestination) Follow(context.Context, func(handover.Kind) error) error { return nil }
func (*BareDestination) Resume(context.Context) error                            { return errors.ErrUnsupported }

func (*BareDestination) Prepare(context.Context, rdmaproto.Prepare) (Prepared, error) {
	return Prepared{}, nil
}

func (*BareDestination) Settle(context.Context, handover.Verdict) handover.Event { return settled }

// Confirm can only presume: a QEMU that has loaded the guest lives on.
func (*BareDestination) Confirm(ctx context.Context, qemu *proc.Process, fed uint64) error {
	const exitTime = 500 * time.Millisecond
	const maxHandshake = 16 << 10 // more than QEMU's TLS handshake takes, and less than any guest
	switch {
	case Exits(ctx, qemu, exitTime):
		return errors.New("it has exited")
	case fed < maxHandshake:
		return errors.New("it has closed the migration after the TLS handshake at the latest")
	}
	return context.Cause(ctx)
}

// Exits says whether a process ends within the limit.
func Exits(ctx context.Context, process *proc.Process, limit time.Duration) bool {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	for !process.Died() {
		if notify.Sleep(ctx, 20*time.Millisecond) != nil {
			return false
		}
	}
	return true
}
