package main

import (
	"context"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/qrdma/qrdma-proxy/internal/command/migrate"
	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/daemon"
)

func newEvacuate() *cobra.Command {
	return likeVirsh(withSettings(&cobra.Command{
		Use:   "evacuate PEER...",
		Short: "Cordon this host, and move all libvirt domains off it",
		Long: `Check this host, the peers and all active domains, spread the domains over the peers
by their free memory, and migrate them through the daemon. A domain that is defined
here takes its definition and its autostart along. "restore" brings them back.

The host is cordoned first, unless --only or --except is given.

A migration that breaks is tried three times. A guest that does not converge gets up to
--max-downtime, and is then moved again with auto-converge. Ctrl-C aborts the jobs, and
another run carries on.

Exit codes: 0 all have moved; 1 domains are left; 3 some may be on either host.`,
		Args: cobra.MinimumNArgs(1),
	}, config.DefaultFile, evacuate, config.HostKeys, config.MoveKeys, config.DefinitionKeys))
}

func evacuate(ctx context.Context, in invocation) error {
	var peers []config.Peer
	for _, name := range in.args {
		peer, err := otherHost(ctx, in, name)
		if err != nil {
			return err
		}
		if !slices.Contains(peers, peer) {
			peers = append(peers, peer)
		}
	}
	if in.DestinationURI != "" && len(peers) > 1 {
		return config.Errorf("destination-uri would send all domains to one host; give each peer a libvirt-uri in its place")
	}
	return runBatch(ctx, in, func(b *migrate.Batch) error { return b.PlanEvacuation(ctx, peers) })
}

func newRestore() *cobra.Command {
	return likeVirsh(withSettings(&cobra.Command{
		Use:   "restore",
		Short: "Uncordon this host, and bring back the domains that evacuate moved",
		Long: `Uncordon this host, find each domain that evacuate has moved away, wherever it is now,
and migrate it back with its definition and its autostart. The disks that were copied
on the way out are copied back. The peers' libvirts must be able to reach this host's.

Ctrl-C aborts the jobs, and another run carries on.

Exit codes: 0 all are back; 1 some are not; 3 some may be on either host.`,
	}, config.DefaultFile, func(ctx context.Context, in invocation) error {
		if err := in.NeedLibvirt(); err != nil {
			return err
		}
		return runBatch(ctx, in, func(b *migrate.Batch) error { return b.PlanRestore(ctx) })
	}, config.HostKeys, []string{"forget"}, config.MoveKeys))
}

func newCordon() *cobra.Command {
	return withSettings(&cobra.Command{
		Use:   "cordon",
		Short: "Refuse new guests on this host",
		Long: `Have the daemon refuse migrations to this host until "uncordon" or "restore", also after
a reboot. Those under way may end, and guests may still leave or be started here.`,
	}, config.DefaultFile, func(ctx context.Context, in invocation) error {
		err := migrate.Cordon(ctx, in.Config, in.log)
		if err == nil {
			fmt.Println("This host is cordoned, and takes no guests.")
		}
		return err
	}, []string{"socket-dir"})
}

func newUncordon() *cobra.Command {
	return withSettings(&cobra.Command{Use: "uncordon", Short: "Take guests on this host again"},
		config.DefaultFile, func(ctx context.Context, in invocation) error {
			err := daemon.SetCordon(ctx, in.SocketDir, false)
			if err == nil {
				fmt.Println("This host takes guests.")
			}
			return err
		}, []string{"socket-dir"})
}
