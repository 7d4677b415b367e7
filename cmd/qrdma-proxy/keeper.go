package main

import (
	"github.com/spf13/cobra"

	"github.com/qrdma/qrdma-proxy/internal/intake/keeper"
)

func newKeeper() *cobra.Command {
	return &cobra.Command{Use: keeper.Command, Short: "Hold QEMU's channels for the proxy that starts this", Args: cobra.NoArgs, Hidden: true,
		RunE: func(*cobra.Command, []string) error { return keeper.Serve() }}
}
