package main

import (
	"context"
	"fmt"
	"net"
	"os"

	"github.com/spf13/cobra"

	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/host"
	"github.com/qrdma/qrdma-proxy/internal/intake"
	"github.com/qrdma/qrdma-proxy/internal/intake/keeper"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/internal/source"
)

func newSend() *cobra.Command {
	return withSettings(&cobra.Command{
		Use:   "send --peer HOST:PORT (--qmp SOCKET | --from URI)",
		Short: "Send one guest to a peer",
		Long: `Send one guest to a peer, and exit.

With --qmp, the proxy starts the migration and follows it to its end. With --from,
somebody else starts it.`,
		Example: `  qrdma-proxy send --peer hostb:49300 --qmp /run/vm1.qmp --tls-dir /etc/qrdma/pki
  (qemu) migrate "exec:qrdma-proxy send --from stdio --peer hostb:49300"`,
	}, "", send, []string{"peer", "qmp", "from", "channels", "max-downtime", "json"}, config.LinkKeys)
}

func send(ctx context.Context, in invocation) error {
	switch {
	case in.Peer == "":
		return config.Errorf("--peer HOST:PORT is required")
	case (in.QMP == "") == (in.From.Network == ""):
		return config.Errorf("give either --qmp SOCKET or --from URI")
	case in.QMP == "" && in.Channels != 0:
		return config.Errorf("--channels needs --qmp; with --from, set multifd in QEMU")
	case in.QMP == "" && in.MaxDowntime != 0:
		return config.Errorf("--max-downtime needs --qmp; with --from, set downtime-limit in QEMU")
	}
	peer, err := in.PeerAddress()
	if err != nil {
		return err
	}
	client, err := in.Client()
	if err != nil {
		return err
	}
	options := source.Options{Session: client(peer), Peer: peer, Host: host.BareSource{}, MaxDowntime: in.MaxDowntime, Log: in.log}
	options.Tracker = report.NewTracker(report.NewID(), report.Source, peer, "")
	out := os.Stdout
	var k *keeper.Keeper
	if in.From.Network == "stdio" {
		out = os.Stderr
	} else {
		k = keeper.Start(in.log)
		defer k.Close()
	}
	return track(options.Tracker, out, in.JSON, func() error {
		switch {
		case in.QMP != "":
			return source.FromQMP(ctx, options, in.QMP, in.Channels, k)
		case in.From.Network == "stdio":
			return source.FromStdio(ctx, options)
		}
		// This also loads the devices' drivers, for which the migration need not wait then.
		if err := in.RDMA.Usable(); err != nil && in.Transport == session.RDMA {
			in.log.Warn("transport rdma cannot be used, so the migration will fail", "reason", err)
		}
		listener, err := listenForQEMU(in.From)
		if err != nil {
			return fmt.Errorf("--from: %w", err)
		}
		in.log.Info("listening for QEMU", "uri", in.From.Network+":"+listener.Addr().String())
		options.Port = &intake.Port{Listener: listener, Keeper: k, Narrow: in.From.Network == "tcp"}
		return source.FromPort(ctx, options, 0)
	})
}

func listenForQEMU(from config.Endpoint) (net.Listener, error) {
	if from.Network == "unix" {
		intake.RemoveStale(from.Address)
		return intake.ListenUnix(from.Address)
	}
	listener, err := net.Listen(from.Network, from.Address)
	if err == nil {
		intake.Narrow(listener.(*net.TCPListener))
	}
	return listener, err
}
