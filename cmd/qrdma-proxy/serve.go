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
	"github.com/qrdma/qrdma-proxy/internal/host/pve"
	"github.com/qrdma/qrdma-proxy/internal/intake/keeper"
	"github.com/qrdma/qrdma-proxy/internal/notify"
)

func newServe() *cobra.Command {
	cmd := withSettings(&cobra.Command{
		Use:   "serve",
		Short: "Carry this host's migrations, as a daemon",
		Long: `Carry the migrations of libvirt, Proxmox VE or plain QEMUs to and from this host. With
--redirect, that is every migration to a peer. Without, it is those that name its socket:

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
	cluster := pve.State()
	k := keeper.Start(in.log)
	defer k.Close()
	d, err := daemon.Start(in.Config, release, k, in.log)
	if err != nil {
		return err
	}
	defer d.Close()
	tellSystemd(systemd.SdNotifyReady)
	if in.Platform == config.Proxmox {
		go reloadWithCluster(ctx, cluster, reloads)
	}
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

// reloadWithCluster asks for a reload whenever the peers or the certificate of a Proxmox node have changed.
func reloadWithCluster(ctx context.Context, last string, reloads chan<- os.Signal) {
	const interval = 2 * time.Second
	for notify.Sleep(ctx, interval) == nil {
		if now := pve.State(); now != last && len(reloads) == 0 {
			last = now
			reloads <- syscall.SIGHUP
		}
	}
}

// tellSystemd ignores errors, since there may be nobody to tell, and does not wait
// long for a service manager whose queue is full.
func tellSystemd(state string) {
	_ = within(time.Second, func() error {
		_, err := systemd.SdNotify(false, state)
		return err
	})
}
