package host

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/intake"
	"github.com/qrdma/qrdma-proxy/qmp"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// QMPDestination is the [Incoming] of a QEMU that was started with -incoming defer.
type QMPDestination struct {
	BareDestination
	Monitored
	incoming *qmp.Incoming
}

// NewQMPDestination checks that QEMU waits for a guest.
func NewQMPDestination(ctx context.Context, m Monitored) (d *QMPDestination, err error) {
	d = &QMPDestination{Monitored: m}
	d.Known = Traits{Control: handover.QMP, PID: m.PID, Held: true, StaysPaused: m.PID.Has("S"), OneChannel: !m.Shared}
	d.Connect = intake.Dialer("unix", m.Path)
	// QMP does not tell of -S. A command line that lacks -incoming is not this QEMU's.
	if !m.PID.Has("incoming") {
		d.Known.StaysPaused = true
		m.Log.Warn("the guest will be left paused, since QEMU's command line cannot be read and may have -S; cont it afterwards, or run the proxy in QEMU's pid namespace")
	}
	d.incoming, err = m.Monitor.Incoming(ctx)
	return d, err
}

func (d *QMPDestination) Prepare(ctx context.Context, request rdmaproto.Prepare) (p Prepared, err error) {
	own, err := d.Monitor.Settings(ctx)
	if err != nil {
		return p, err
	}
	wanted := qmp.Settings{Capabilities: map[string]bool{}, Parameters: request.Parameters}
	maps.Copy(wanted.Capabilities, request.Capabilities)
	if _, has := own.Capabilities["switchover-ack"]; has && request.SwitchoverAck {
		wanted.Capabilities["switchover-ack"], wanted.Capabilities["return-path"] = true, true
	}
	// These are asked now, since QEMU may not answer while it loads.
	p.Machine, _ = d.incoming.Machine(ctx) // only for a hint
	if p.BlockSizes, err = d.incoming.BlockSizes(ctx); err != nil {
		return p, err
	}
	uri := "unix:" + d.Path
	if !d.Shared {
		if uri, err = d.giveConnection(ctx, wanted); err != nil {
			return p, err
		}
	}
	if err := d.incoming.Listen(ctx, wanted, uri); err != nil {
		return p, err
	}
	p.Capabilities = map[string]bool{"postcopy-preempt": own.Capabilities["postcopy-preempt"] || wanted.Capabilities["postcopy-preempt"]}
	p.Parameters = map[string]any{"multifd-compression": own.Parameters["multifd-compression"]}
	return p, nil
}

// giveConnection makes the main channel of a QEMU that cannot listen for it.
func (d *QMPDestination) giveConnection(ctx context.Context, wanted qmp.Settings) (uri string, err error) {
	if wanted.Capabilities["multifd"] || wanted.Capabilities["postcopy-preempt"] {
		return "", errors.New("it cannot reach the proxy's folder, and so takes one channel; turn multifd and postcopy-preempt off, or set TMPDIR to a folder that both see, with a short path")
	}
	listener, err := net.Listen("unix", d.Path)
	if err != nil {
		return "", err
	}
	defer listener.Close()
	near, err := d.Connect(ctx)
	if err != nil {
		return "", err
	}
	d.Connect = func(context.Context) (net.Conn, error) { return near, nil }
	far, err := listener.Accept()
	if err != nil {
		return "", err
	}
	return d.give(ctx, far)
}

func (d *QMPDestination) Follow(ctx context.Context, note func(handover.Kind) error) error {
	if err := d.incoming.Wait(ctx, func() error { return note(handover.PostcopyLoading) }); err != nil {
		return err
	}
	return note(handover.LoadCompleted)
}

// Confirm leaves the word to Follow.
func (*QMPDestination) Confirm(context.Context, *proc.Process, uint64) error { return nil }

func (d *QMPDestination) Resume(ctx context.Context) error {
	if err := d.incoming.Resume(ctx); err != nil {
		return fmt.Errorf("run the guest at the destination: %w", err)
	}
	return nil
}

// Settle takes the proxy's settings out of the QEMU in which the guest lives on.
func (d *QMPDestination) Settle(ctx context.Context, v handover.Verdict) handover.Event {
	const restoreTimeout = 30 * time.Second
	if v.Owner != handover.AtDestination {
		return settled
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), restoreTimeout)
	defer cancel()
	if err := d.incoming.Restore(ctx); err != nil {
		d.Log.Warn("the guest has moved, but QEMU keeps the proxy's migration settings; if it is paused, cont it once before it moves again", "cause", err)
	}
	return settled
}
