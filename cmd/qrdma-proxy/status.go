package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/daemon"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

func newStatus() *cobra.Command {
	cmd := withSettings(&cobra.Command{Use: "status", Short: "Show the daemon's live and recent migrations"},
		config.DefaultFile, status, []string{"json", "watch", "socket-dir"})
	// A daemon runs on after a reload that has failed, which is just when its status is wanted.
	strictly := cmd.RunE
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		flags := cmd.Flags()
		_, fault := config.Load(flags, config.DefaultFile)
		if fault == nil || errors.Is(fault, fs.ErrNotExist) {
			return strictly(cmd, args)
		}
		// Only a fault in the file is passed over: what the user has just typed must be right.
		valid := config.Despite(flags, config.DefaultFile)
		_ = flags.Set("config", os.DevNull)
		if _, err := config.Load(flags, ""); err != nil {
			return failure{err}
		}
		screen.configure(valid)
		fmt.Fprintf(screen, "qrdma-proxy: going on despite the config file: %s\n", shorten(fault.Error()))
		if err := status(interruptible(), invocation{Config: valid}); err != nil {
			return failure{err}
		}
		return nil
	}
	return cmd
}

func status(ctx context.Context, in invocation) error {
	if in.Watch && !in.JSON && term.IsTerminal(int(os.Stdout.Fd())) {
		return watch(ctx, in.SocketDir)
	}
	for {
		s, err := daemon.ReadStatus(ctx, in.SocketDir)
		switch {
		case err != nil:
		case in.JSON:
			err = printJSON(os.Stdout, s)
		default:
			err = printStatus(os.Stdout, s)
		}
		if err != nil || !in.Watch || notify.Sleep(ctx, time.Second) != nil {
			return err
		}
	}
}

func headline(s daemon.Status) string {
	parts := []string{fmt.Sprintf("%s: qrdma-proxy %s", s.Name, s.Version), humanize.IBytes(s.PinnedBytes) + " pinned"}
	if len(s.Redirect) > 0 {
		redirected := slices.DeleteFunc(slices.Clone(s.Redirect), func(p daemon.PeerStatus) bool { return !p.Redirected })
		parts = append(parts, fmt.Sprintf("%d of %d peers redirected", len(redirected), len(s.Redirect)))
	}
	if s.Draining {
		parts = append(parts, "draining")
	}
	if len(s.Migrations) == 0 {
		parts = append(parts, "no migrations")
	}
	return strings.Join(parts, ", ")
}

func direction(role string) string {
	return map[string]string{report.Source: "to", report.Destination: "from"}[role]
}

func peerOf(r report.Report) string { return direction(r.Role) + " " + cmp.Or(r.Peer, "?") }

func diskLines(s daemon.Status) (lines []string) {
	for _, d := range s.Disks {
		lines = append(lines, fmt.Sprintf("%s: copying a disk %s %s, %s so far", d.Guest, direction(d.Role), d.Peer, humanize.IBytes(d.Bytes)))
	}
	return lines
}

func printStatus(out io.Writer, s daemon.Status) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, headline(s))
	if len(s.Migrations) > 0 {
		fmt.Fprintln(table, "\nID\tDOMAIN\tPEER\tSTATUS\tTRANSPORT\tMOVED\tRATE\tPASS\tPLACEMENT\tPINNED\tREQUESTS\tCOMPLETIONS\tTIME\tDOWNTIME")
	}
	notes := diskLines(s)
	for _, r := range s.Migrations {
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%s\t%s\t%d\t%s\t%s\t%d\t%d\t%s\t%s\n", r.ID, cmp.Or(r.Guest, "-"), peerOf(r), r.Status, r.Transport,
			humanize.IBytes(r.BytesDirect+r.BytesRelayed), perSecond(r.Rate), r.Pass, placements(r.Blocks),
			humanize.IBytes(r.PinnedBytes), r.WorkRequests, r.Completions, milliseconds(&r.TotalMS), milliseconds(r.DowntimeMS))
		if r.Waiting {
			notes = append(notes, r.ID+": "+r.Advice)
		} else if r.Status == report.Running {
			state := join(", ", r.Phase, leftOf(r), "dirtying "+perSecond(r.DirtyRate), limitOf(r), savedBy(r), outlook(r))
			notes = append(notes, join(": ", r.ID, state, r.Advice))
		} else if r.Error != "" {
			notes = append(notes, r.ID+": "+r.Error)
		}
	}
	if s.RedirectTrouble != "" {
		notes = append(notes, "redirect: "+s.RedirectTrouble)
	}
	for _, p := range s.Redirect {
		if p.Trouble != s.RedirectTrouble {
			notes = append(notes, fmt.Sprintf("redirect to %s: %s", p.Peer, p.Trouble))
		}
	}
	for _, note := range notes {
		fmt.Fprintf(table, "\n%s\n", note)
	}
	return table.Flush()
}

// placements sums up blocks, as in "pinned 8.0 GiB, relay 16 MiB".
func placements(blocks []report.Block) string {
	sizes := map[rdmaproto.Placement]uint64{}
	for _, b := range blocks {
		sizes[b.Placement] += b.Size
	}
	var parts []string
	for _, p := range slices.SortedFunc(maps.Keys(sizes), func(a, b rdmaproto.Placement) int { return cmp.Compare(sizes[b], sizes[a]) }) {
		parts = append(parts, fmt.Sprintf("%s %s", p, humanize.IBytes(sizes[p])))
	}
	return cmp.Or(strings.Join(parts, ", "), "-")
}
