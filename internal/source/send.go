package source

import (
	"context"
	"fmt"
	"sync"

	"github.com/qrdma/qrdma-proxy/internal/host"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/intake"
	"github.com/qrdma/qrdma-proxy/internal/intake/keeper"
)

// FromPort carries the one migration that comes to the options' port, and closes that.
// pid is QEMU, or 0 if only a connection can tell.
func FromPort(ctx context.Context, options Options, pid proc.PID) error {
	m := New(options)
	m.ownsPort = true
	if pid.IsQEMU() {
		m.identify(pid)
	}
	var serving sync.WaitGroup
	defer serving.Wait()
	taking, stop := context.WithCancel(context.WithoutCancel(ctx))
	defer stop()
	serving.Go(func() { m.Port.Serve(taking, m.Take, m.loop.Fail) })
	return m.Run(ctx)
}

// FromStdio carries the migration of the QEMU that has started this process.
func FromStdio(ctx context.Context, options Options) error {
	in, err := intake.Stdio(ctx)
	if err != nil {
		return err
	}
	m := New(options)
	if !m.Take(in) {
		return fmt.Errorf("the input is not a QEMU's main channel: it begins with %q", in.Head)
	}
	return m.Run(ctx)
}

// FromQMP starts a migration on the QEMU behind a QMP socket, and carries it. k may be nil.
func FromQMP(ctx context.Context, options Options, socket string, channels int, k *keeper.Keeper) error {
	qemu, err := host.DialMonitor(ctx, socket, options.Log)
	if err != nil {
		return err
	}
	defer qemu.Close()
	if options.Host, err = host.NewQMPSource(ctx, qemu, channels); err != nil {
		return err
	}
	listener, err := intake.ListenUnix(qemu.Path)
	if err != nil {
		return err
	}
	defer listener.Close()
	if err := qemu.PID.Give(qemu.Path); err != nil {
		return err
	}
	options.Port = &intake.Port{Listener: listener, Keeper: k}
	return FromPort(ctx, options, qemu.PID)
}
