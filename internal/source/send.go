package source

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"sync"

	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/intake"
	"github.com/qrdma/qrdma-proxy/qmp"
)

// FromListener carries the one migration that comes to listener, and closes that.
func FromListener(ctx context.Context, options Options, listener net.Listener) error {
	m := New(options)
	var serving sync.WaitGroup
	defer serving.Wait()
	taking, stop := context.WithCancel(context.WithoutCancel(ctx))
	defer stop()
	serving.Go(func() { intake.Serve(taking, listener, m.Keeper, m.log, m.Take) })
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

// FromQMP starts a migration on the QEMU behind a QMP socket, and carries it.
func FromQMP(ctx context.Context, options Options, socket string, channels int) error {
	driver := &Driver{PID: proc.UnixListener(socket), Channels: channels}
	monitor, err := qmp.Dial(ctx, socket)
	if err != nil {
		return err
	}
	defer monitor.Close()
	if driver.Outgoing, err = monitor.Outgoing(ctx); err != nil {
		return err
	}
	dir, err := driver.PID.PrivateDir()
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	path := filepath.Join(dir, "sock")
	listener, err := intake.ListenUnix(path)
	if err != nil {
		return err
	}
	defer listener.Close()
	if err := driver.PID.Give(path); err != nil {
		return err
	}
	driver.URI, options.Driver = "unix:"+path, driver
	return FromListener(ctx, options, listener)
}
