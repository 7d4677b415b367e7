package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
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
	return withSettings(&cobra.Command{Use: "status", Short: "Show the daemon's live and recent migrations"},
		config.DefaultFile, status, []string{"json", "watch", "socket-dir"})
}

func status(ctx context.Context, in invocation) error {
	const clearScreen = "\x1b[H\x1b[2J"
	for {
		s, err := daemon.ReadStatus(ctx, in.SocketDir)
		switch {
		case err != nil:
		case in.JSON:
			err = printJSON(os.Stdout, s)
		case in.Watch && term.IsTerminal(int(os.Stdout.Fd())):
			fmt.Print(clearScreen)
			fallthrough
		default:
			err = printStatus(os.Stdout, s)
		}
		if err != nil || !in.Watch || notify.Sleep(ctx, time.Second) != nil {
			return err
		}
	}
}

func printStatus(out io.Writer, s daemon.Status) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintf(table, "%s: qrdma-proxy %s, %s pinned", s.Name, s.Version, humanize.IBytes(s.PinnedBytes))
	if s.Draining {
		fmt.Fprint(table, ", draining")
	}
	if len(s.Migrations) == 0 {
		fmt.Fprintln(table, ", no migrations")
		return table.Flush()
	}
	fmt.Fprintln(table, "\n\nID\tDOMAIN\tPEER\tSTATUS\tTRANSPORT\tMOVED\tRATE\tPASS\tPLACEMENT\tPINNED\tREQUESTS\tCOMPLETIONS")
	var failures string
	for _, r := range s.Migrations {
		way := map[string]string{report.Source: "to", report.Destination: "from"}[r.Role]
		fmt.Fprintf(table, "%s\t%s\t%s %s\t%s\t%s\t%s\t%s/s\t%d\t%s\t%s\t%d\t%d\n", r.ID, cmp.Or(r.Guest, "-"), way, r.Peer, r.Status, r.Transport,
			humanize.IBytes(r.BytesDirect+r.BytesRelayed), humanize.IBytes(r.Rate), r.Pass, placements(r.Blocks),
			humanize.IBytes(r.PinnedBytes), r.WorkRequests, r.Completions)
		if r.Error != "" {
			failures += fmt.Sprintf("\n%s: %s\n", r.ID, r.Error)
		}
	}
	fmt.Fprint(table, failures)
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
