package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/qrdma/qrdma-proxy/internal/command/doctor"
	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/daemon"
	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/host"
	"github.com/qrdma/qrdma-proxy/internal/host/virt"
	"github.com/qrdma/qrdma-proxy/internal/report"
)

func newMigrate() *cobra.Command {
	return withSettings(&cobra.Command{
		Use:   "migrate DOMAIN PEER",
		Short: "Migrate a libvirt domain through the daemon",
		Long: `Check a domain and a peer, and have libvirt migrate the domain there through the
daemon. Ctrl-C aborts the job. The migration is peer-to-peer, so this host's libvirt
must be able to reach the peer's.`,
		Args: cobra.ExactArgs(2),
	}, config.DefaultFile, migrate,
		[]string{"destination-uri", "channels", "auto-converge", "persistent", "undefine-source", "json", "socket-dir", "libvirt-socket", "tls-dir", "insecure"})
}

func migrate(ctx context.Context, in invocation) error {
	domain := in.args[0]
	peer, err := in.PeerNamed(in.args[1])
	if err != nil {
		return err
	}
	if in.IsSelf(peer) {
		return config.Errorf("%s is this host", peer.Name)
	}
	tracker := report.NewTracker("", report.Source, peer.Name, domain)
	latest := func() report.Report { return reportOfDaemon(in.SocketDir, tracker.Report()) }

	findings := doctor.Migration(ctx, in.Config, domain, peer)
	if err = printFindings(screen, findings); findings.Failed() {
		err = errors.New("a check has failed, so the migration was not started")
	}
	if err == nil {
		stop := showProgress(latest)
		err = virt.Host{Socket: in.LibvirtSocket}.Migrate(ctx, virt.Migration{
			Domain: domain, Destination: cmp.Or(in.DestinationURI, peer.LibvirtURI, sshURI(peer.Address)),
			URI:      (&url.URL{Scheme: "unix", Path: daemon.SocketPath(in.Config, peer.Name)}).String(),
			Channels: cmp.Or(in.Channels, host.DefaultChannels()), AutoConverge: in.AutoConverge,
			Persistent: in.Persistent, UndefineSource: in.UndefineSource,
		})
		stop()
	}
	tracker.End(err)
	final := latest()
	for tries := 0; final.Status == report.Running && tries < 100; tries++ { // the daemon ends a moment after libvirt
		time.Sleep(50 * time.Millisecond)
		final = latest()
	}
	if err != nil && final.Error != "" && final.Error != err.Error() {
		err = fmt.Errorf("%w; the daemon says: %s", err, final.Error)
	}
	if errors.Is(err, virt.ErrUnsettled) {
		err = handover.Verdict{Cause: err, Advice: "run `virsh domstate --reason` on both hosts, and resume the domain here only if the peer does not have it"}
	}
	final.SetResult(err) // libvirt has the last word
	printReport(os.Stdout, final, in.JSON)
	return err
}

// reportOfDaemon returns the daemon's report of the migration that own describes,
// or own if there is none.
func reportOfDaemon(socketDir string, own report.Report) report.Report {
	status, _ := daemon.ReadStatus(context.Background(), socketDir)
	for _, r := range status.Migrations {
		if r.Role == own.Role && r.Guest == own.Guest && r.Peer == own.Peer && r.Started.After(own.Started) {
			return r
		}
	}
	return own
}

func sshURI(address string) string {
	host, _, _ := net.SplitHostPort(address)
	if strings.Contains(host, ":") {
		host = "[" + host + "]"
	}
	return (&url.URL{Scheme: "qemu+ssh", Host: host, Path: "/system"}).String()
}
