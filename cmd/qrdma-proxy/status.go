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

	"github.com/qrdma/qrdma-proxy/internal/command/migrate"
	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/daemon"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

func newStatus() *cobra.Command {
	cmd := withSettings(&cobra.Command{
		Use:   "status [DOMAIN...]",
		Short: "Show the daemon's live and recent migrations",
		Long:  "Show the daemon's live and recent migrations, or those of some domains. In a name, * and ? are wildcards.",
		Args:  cobra.ArbitraryArgs,
	}, config.DefaultFile, status, []string{"json", "watch", "socket-dir"})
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
		if err := status(interruptible(), invocation{Config: valid, args: args}); err != nil {
			return failure{err}
		}
		return nil
	}
	return cmd
}

func status(ctx context.Context, in invocation) error {
	if in.Watch && !in.JSON && term.IsTerminal(int(os.Stdout.Fd())) {
		return watch(ctx, in)
	}
	for {
		s, err := readStatus(ctx, in)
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

// readStatus leaves out the domains that the user has not named, if any are.
func readStatus(ctx context.Context, in invocation) (daemon.Status, error) {
	s, err := daemon.ReadStatus(ctx, in.SocketDir)
	if len(in.args) > 0 {
		s.Migrations = slices.DeleteFunc(s.Migrations, func(r report.Report) bool { return !migrate.MatchesAny(in.args, r.Guest) })
		s.Disks = slices.DeleteFunc(s.Disks, func(d daemon.Disk) bool { return !migrate.MatchesAny(in.args, d.Guest) })
	}
	return s, err
}

func headline(s daemon.Status) string {
	parts := []string{fmt.Sprintf("%s: qrdma-proxy %s", s.Name, s.Version)}
	if s.PinnedBytes > 0 {
		parts = append(parts, humanize.IBytes(s.PinnedBytes)+" pinned")
	}
	if len(s.Redirect) > 0 {
		redirected := slices.DeleteFunc(slices.Clone(s.Redirect), func(p daemon.PeerStatus) bool { return !p.Redirected })
		parts = append(parts, fmt.Sprintf("%d of %d peers redirected", len(redirected), len(s.Redirect)))
	}
	if s.Cordoned {
		parts = append(parts, "cordoned")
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

// timeOfDay gives the date only of an earlier day.
func timeOfDay(t, now time.Time) string {
	t = t.In(now.Location())
	if t.Format(time.DateOnly) == now.Format(time.DateOnly) {
		return t.Format(time.TimeOnly)
	}
	return t.Format("Jan 02 15:04")
}

// details has what only a running migration needs shown.
func details(r report.Report) string {
	if r.Phase == report.PhaseDisks {
		return join(", ", "copying disks", perSecond(r.Rate), leftOf(r), outlook(r))
	}
	state := join(", ", r.Phase, fmt.Sprint("pass ", max(r.Pass, 1)), perSecond(r.Rate), leftOf(r), outlook(r))
	costs := join(", ", "dirtying "+perSecond(r.DirtyRate), limitOf(r), savedBy(r))
	way := join(", ", r.Transport, placements(r.Blocks))
	if r.Transport == session.RDMA {
		way += fmt.Sprintf(", %s pinned now, %d requests, %d completions", humanize.IBytes(r.PinnedBytes), r.WorkRequests, r.Completions)
	}
	return join("\n  ", state, costs, way, r.Advice)
}

func printStatus(out io.Writer, s daemon.Status) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, headline(s))
	// The transport tells nothing on a host that has only TCP.
	hasRDMA := slices.ContainsFunc(s.Migrations, func(r report.Report) bool { return r.Transport == session.RDMA })
	row := func(transport string, cells ...string) {
		if hasRDMA {
			cells = append(cells, transport)
		}
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	if len(s.Migrations) > 0 {
		row("TRANSPORT", "\nSTARTED", "ID", "DOMAIN", "PEER", "STATUS", "MOVED", "TIME", "DOWNTIME")
	}
	var notes []string
	for _, r := range s.Migrations {
		row(r.Transport, timeOfDay(r.Started, time.Now()), r.ID, cmp.Or(r.Guest, "-"), peerOf(r), r.Status,
			humanize.IBytes(r.Moved()), milliseconds(&r.TotalMS), milliseconds(r.DowntimeMS))
		if r.Waiting || r.Status == report.Completed && r.Advice != "" {
			notes = append(notes, r.ID+": "+r.Advice)
		} else if r.Status == report.Running {
			notes = append(notes, r.ID+": "+details(r))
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
	return strings.Join(parts, ", ")
}
