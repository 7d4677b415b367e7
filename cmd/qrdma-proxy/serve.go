package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	systemd "github.com/coreos/go-systemd/v22/daemon"
	"github.com/spf13/cobra"

	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/daemon"
	"github.com/qrdma/qrdma-proxy/internal/intake/keeper"
)

func newServe() *cobra.Command {
	cmd := withSettings(&cobra.Command{
		Use:   "serve",
		Short: "Carry libvirt's migrations, as a daemon",
		Long: `Carry libvirt's migrations to and from this host. With --redirect, that is every
migration to a peer, whoever starts it. Without, it is those that name the peer's socket:

  virsh migrate --live vm1 qemu+ssh://hostb/system --migrateuri unix:///run/qrdma/hostb/sock

The settings come from ` + config.DefaultFile + `. SIGHUP reloads them and the
certificates. SIGTERM lets the live migrations end first; a second one aborts them.`,
	}, config.DefaultFile, serve, config.DaemonKeys, config.LinkKeys)
	// The guard does not wait for a daemon that cannot start, whatever the cause.
	start := cmd.RunE
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		_, _, unguarded := loadGuard(cmd.Flags())
		err := start(cmd, args)
		if err != nil && unguarded != nil {
			fmt.Fprintf(screen, "qrdma-proxy: the guard is not in force: %v\n", unguarded)
		}
		return err
	}
	return cmd
}

func serve(ctx context.Context, in invocation) error {
	reloads, stops := make(chan os.Signal, 1), make(chan os.Signal, 2)
	signal.Notify(reloads, syscall.SIGHUP)
	signal.Notify(stops, syscall.SIGINT, syscall.SIGTERM)
	k := keeper.Start(in.log)
	defer k.Close()
	d, err := daemon.Start(in.Config, release, k, in.log)
	if err != nil {
		return err
	}
	defer d.Close()
	tellSystemd(systemd.SdNotifyReady)
	for ctx.Err() == nil {
		select {
		case <-ctx.Done():
		case <-reloads:
			if err := d.Reload(in.reload); err != nil {
				in.log.Error("cannot reload, so the old settings stay", "cause", err)
			}
		}
	}

	tellSystemd(systemd.SdNotifyStopping)
	patience, lose := context.WithCancel(context.Background())
	defer lose()
	go func() {
		<-stops // the one that ended ctx
		<-stops
		signal.Stop(stops)
		lose()
	}()
	d.Drain(patience)
	return nil
}

// tellSystemd ignores errors, since there may be nobody to tell, and does not wait
// long for a service manager whose queue is full.
func tellSystemd(state string) {
	_ = within(time.Second, func() error {
		_, err := systemd.SdNotify(false, state)
		return err
	})
}
