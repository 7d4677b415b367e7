package main

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"slices"
	"text/tabwriter"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/qrdma/qrdma-proxy/internal/command/doctor"
	"github.com/qrdma/qrdma-proxy/internal/command/migrate"
	"github.com/qrdma/qrdma-proxy/internal/config"
)

func newEvacuate() *cobra.Command {
	return likeVirsh(withSettings(&cobra.Command{
		Use:   "evacuate PEER...",
		Short: "Move all libvirt domains off this host",
		Long: `Check this host, the peers and all active domains, spread the domains over the peers
by their free memory, and migrate them through the daemon. A domain that is defined
here takes its definition along.

A migration that fails for a cause that may pass is tried three times. A guest that does
not converge is moved again with auto-converge. Ctrl-C aborts the jobs, and another run
carries on.

Exit codes: 0 the host is empty; 1 domains are left; 3 some may be on either host.`,
		Args: cobra.MinimumNArgs(1),
	}, config.DefaultFile, evacuate, []string{"concurrency", "dry-run"}, config.MoveKeys))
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
	if err := migrate.CheckOptions(in.Config); err != nil {
		return err
	} else if in.DestinationURI != "" && len(peers) > 1 {
		return config.Errorf("destination-uri would send all domains to one host; give each peer a libvirt-uri in its place")
	}
	e := &migrate.Evacuation{Config: in.Config, Log: in.log, Show: func(f doctor.Findings) {
		_ = printFindings(screen, slices.DeleteFunc(slices.Clone(f), func(one doctor.Finding) bool { return one.Result == doctor.OK }))
	}}
	err := e.Plan(ctx, peers)
	planned := err == nil
	if planned && !in.DryRun {
		stop := showProgress(func() []string { return evacuationLines(e.Summary()) })
		err = e.Run(ctx)
		stop()
	}
	printResult(os.Stdout, e.Summary(), in.JSON, func(out io.Writer) error {
		if !planned {
			return nil
		}
		return printEvacuation(out, e.Summary(), in.DryRun)
	})
	return cmp.Or(e.Summary().Err(), err)
}

// evacuationLines has the total first and the running domains next, since the last lines may not fit.
func evacuationLines(s migrate.Summary) []string {
	total := fmt.Sprintf("%d of %d domains moved", s.Count(migrate.Moved), len(s.Domains))
	if left, known := s.TimeLeft(); known {
		total += ", about " + roughly(left) + " left"
	}
	order := []string{migrate.Running, migrate.Unknown, migrate.Left, migrate.Queued, migrate.Moved, migrate.Gone}
	domains := slices.SortedStableFunc(slices.Values(s.Domains), func(a, b migrate.Domain) int {
		return slices.Index(order, a.Status) - slices.Index(order, b.Status)
	})
	lines := []string{total}
	for _, d := range domains {
		state := join(": ", d.Status, d.Reason)
		if r := d.Report; d.Status == migrate.Running && r.Waiting {
			state = outlook(*r)
		} else if d.Status == migrate.Running {
			state = join("  ", bar(*r, 10), leftOf(*r), perSecond(r.Rate), outlook(*r))
		}
		if d.AutoConverge && d.Status == migrate.Running {
			state += " (slowed)"
		}
		lines = append(lines, fmt.Sprintf("%-14.14s %-9.9s %s", d.Name, d.Peer, state))
	}
	return lines
}

func printEvacuation(out io.Writer, s migrate.Summary, dryRun bool) error {
	if len(s.Domains) == 0 {
		_, err := fmt.Fprintln(out, "This host has no active domains.")
		return err
	}
	var reasons bytes.Buffer
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "DOMAIN\tSIZE\tPEER\tSTATUS\tTRIES\tTIME\tDOWNTIME")
	for _, d := range s.Domains {
		took, downtime := "-", "-"
		if d.Status == migrate.Moved {
			took, downtime = milliseconds(&d.Report.TotalMS), milliseconds(d.Report.DowntimeMS)
		}
		if d.Status == migrate.Moved && d.AutoConverge {
			d.Status += " with auto-converge"
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%d\t%s\t%s\n", d.Name, humanize.IBytes(d.Size), cmp.Or(d.Peer, "-"), d.Status, d.Tries, took, downtime)
		if d.Reason != "" {
			fmt.Fprintf(&reasons, "%s: %s\n", d.Name, d.Reason)
		}
	}
	if dryRun {
		fmt.Fprintf(table, "\n%d of %d domains would be moved.\n", s.Count(migrate.Queued), len(s.Domains))
	} else {
		fmt.Fprintf(table, "\nMoved %d of %d domains in %s.\n", s.Count(migrate.Moved), len(s.Domains), roughly(time.Duration(s.TotalMS)*time.Millisecond))
	}
	if err := table.Flush(); err != nil {
		return err
	}
	_, err := reasons.WriteTo(out)
	return err
}
