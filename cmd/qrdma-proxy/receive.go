package main

import (
	"context"
	"os"

	"github.com/spf13/cobra"

	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/dest"
	"github.com/qrdma/qrdma-proxy/internal/host"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/session"
)

func newReceive() *cobra.Command {
	return withSettings(&cobra.Command{
		Use:   "receive --listen HOST:PORT (--qmp SOCKET | --to URI)",
		Short: "Receive one guest from a peer",
		Long: `Receive one guest from a peer, and exit.

--qmp takes a QEMU started with -incoming defer. The guest resumes there if it was
running, unless QEMU has -S. --to takes a QEMU that listens already; start that one
with -S, and cont it once the source has completed.

To write a guest's private memory, the proxy needs the right to trace its QEMU, which
root and CAP_SYS_PTRACE give. Without that right, those pages are relayed.`,
		Example: `  qrdma-proxy receive --listen [::]:49300 --qmp /run/vm1.qmp --tls-dir /etc/qrdma/pki`,
	}, "", receive, []string{"listen", "qmp", "to", "json"}, config.LinkKeys)
}

func receive(ctx context.Context, in invocation) error {
	if (in.QMP == "") == (in.To.Network == "") {
		return config.Errorf("give either --qmp SOCKET or --to URI")
	}
	server, err := in.Server()
	if err != nil {
		return err
	}
	if err := in.RDMA.Usable(); err != nil && in.Transport == session.RDMA {
		in.log.Warn("transport rdma cannot be used, so sources will be refused", "reason", err)
	}
	receiver := dest.Receiver{Session: server, Log: in.log, Tracker: report.NewTracker("", report.Destination, "", "")}
	receiver.Host = func() host.Incoming { return host.Listening(in.To.Network, in.To.Address) }
	return track(receiver.Tracker, os.Stdout, in.JSON, func() error {
		if in.QMP != "" {
			release, err := receiver.ByQMP(ctx, in.QMP)
			if err != nil {
				return err
			}
			defer release()
		}
		listener, err := config.Listen("listen", in.Listen)
		if err != nil {
			return err
		}
		in.log.Info("listening for the source", "address", listener.Addr())
		return receiver.Run(ctx, listener)
	})
}
