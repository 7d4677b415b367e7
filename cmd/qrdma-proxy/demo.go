package main

import (
	"context"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/qrdma/qrdma-proxy/internal/command/demo"
	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/report"
)

func newDemo() *cobra.Command {
	return withSettings(&cobra.Command{
		Use:   "demo",
		Short: "Migrate a live guest on this host",
		Long: `Start a small guest in QEMU, migrate it to a second QEMU through two proxies, and
check it. That goes over RDMA where this host has a device, and else over TCP.
It is encrypted, with certificates that the demo makes. --require-encryption=false
shows a trusted network, on which the device writes the guest's memory.`,
	}, "", runDemo, []string{"channels", "json"}, config.LinkKeys)
}

func runDemo(ctx context.Context, in invocation) error {
	d := demo.Demo{Config: *in.Config, Log: in.log, Tracker: report.NewTracker("", report.Source, "", ""),
		Say: func(step string) { fmt.Fprintln(screen, step) }}
	return track(d.Tracker, os.Stdout, in.JSON, func() error { return d.Run(ctx) })
}
