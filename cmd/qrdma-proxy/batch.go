package main

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/qrdma/qrdma-proxy/internal/command/doctor"
	"github.com/qrdma/qrdma-proxy/internal/command/migrate"
)

// runBatch shows the checks, the progress and the summary of an evacuation or a restore.
func runBatch(ctx context.Context, in invocation, plan func(*migrate.Batch) error) error {
	if err := migrate.CheckOptions(in.Config); err != nil {
		return err
	}
	b := &migrate.Batch{Config: in.Config, Log: in.log, Show: func(f doctor.Findings) {
		_ = printFindings(screen, slices.DeleteFunc(slices.Clone(f), func(one doctor.Finding) bool { return one.Result == doctor.OK }))
	}}
	err := plan(b)
	planned := err == nil
	if planned && !in.DryRun {
		stop := showProgress(func() []string { return batchLines(b.Summary()) })
		err = b.Run(ctx)
		stop()
	}
	printResult(os.Stdout, b.Summary(), in.JSON, func(out io.Writer) error {
		if !planned {
			return nil
		}
		return printBatch(out, b.Summary(), in.DryRun)
	})
	return cmp.Or(b.Summary().Err(), err)
}

// batchLines has the total first and the running domains next, since the last lines may not fit.
func batchLines(s migrate.Summary) []string {
	total := fmt.Sprintf("%d of %d domains moved", s.Count(migrate.Moved), len(s.Domains))
	if left, known := s.TimeLeft(); known {
		total += ", about " + roughly(left) + " left"
	}
	order := []string{migrate.Running, migrate.Unknown, migrate.Left, migrate.Queued, migrate.Moved, migrate.Home, migrate.Gone}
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

func printBatch(out io.Writer, s migrate.Summary, dryRun bool) error {
	var text bytes.Buffer
	switch {
	case len(s.Domains) > 0:
		printDomains(&text, s, dryRun)
	case s.Restores:
		fmt.Fprintln(&text, "No domain is to be brought back.")
	default:
		fmt.Fprintln(&text, "This host has no active domains to move.")
	}
	for _, d := range s.Domains {
		for _, note := range append([]string{d.Reason}, d.Warnings...) {
			if note != "" {
				fmt.Fprintf(&text, "%s: %s\n", d.Name, note)
			}
		}
	}
	for _, d := range s.ShutOff {
		fmt.Fprintf(&text, "%s: it is shut off, and stays here%s\n", d.Name, map[bool]string{true: "; it has autostart, so it will boot at the reboot"}[d.Autostart])
	}
	if s.Cordoned && !dryRun {
		fmt.Fprintln(&text, "This host is cordoned until `qrdma-proxy restore` or `uncordon`.")
	}
	_, err := text.WriteTo(out)
	return err
}

func printDomains(text *bytes.Buffer, s migrate.Summary, dryRun bool) {
	table := tabwriter.NewWriter(text, 0, 0, 2, ' ', 0)
	defer table.Flush()
	fmt.Fprintln(table, "DOMAIN\tSIZE\tPEER\tSTATUS\tTRIES\tTIME\tDOWNTIME\tDISKS")
	waiting := 0
	for _, d := range s.Domains {
		took, downtime := "-", "-"
		switch {
		case d.Status == migrate.Moved:
			took, downtime = milliseconds(&d.Report.TotalMS), milliseconds(d.Report.DowntimeMS)
			if d.AutoConverge {
				d.Status += " with auto-converge"
			}
		case d.Status == migrate.Queued && d.Reason != "":
			waiting++
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%d\t%s\t%s\t%s\n", d.Name, humanize.IBytes(d.Size), cmp.Or(d.Peer, "-"), d.Status, d.Tries, took, downtime,
			cmp.Or(strings.Join(d.Disks, ","), "-"))
	}
	if !dryRun {
		fmt.Fprintf(table, "\nMoved %d of %d domains in %s.\n", s.Count(migrate.Moved), len(s.Domains), roughly(time.Duration(s.TotalMS)*time.Millisecond))
		return
	}
	fmt.Fprintf(table, "\n%d of %d domains would be moved.\n", s.Count(migrate.Queued)-waiting, len(s.Domains))
	if waiting > 0 {
		fmt.Fprintf(table, "%d would have to wait, and cannot be checked until then.\n", waiting)
	}
}
