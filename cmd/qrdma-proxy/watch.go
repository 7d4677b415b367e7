package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/qrdma/qrdma-proxy/internal/daemon"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/report"
)

const graphWidth = 20

// watch redraws a terminal each second. Once the daemon has answered, it waits out a restart.
func watch(ctx context.Context, in invocation) error {
	const home, eraseRest, eraseBelow = "\x1b[H", "\x1b[K", "\x1b[J"
	var view board
	for first := true; ; first = false {
		s, err := readStatus(ctx, in)
		if err != nil && first {
			return err
		}
		width, height := sizeOf(os.Stdout)
		lines := view.draw(s, height-1)
		if err != nil {
			lines = []string{err.Error()}
		}
		if _, err := fmt.Print(home + strings.Join(fit(lines, width, height), eraseRest+"\n") + eraseRest + "\n" + eraseBelow); err != nil {
			return err
		}
		if notify.Sleep(ctx, time.Second) != nil {
			return nil
		}
	}
}

// board lays a status out in 80 columns. It remembers what each live migration has had left.
type board struct{ left map[string][]uint64 }

// draw gives the live migrations all the lines that they need, and the ended ones the rest.
func (b *board) draw(s daemon.Status, height int) []string {
	const columns = "%-15.15s %-16.16s %-9.9s %8s %10s  %s"
	var brief, full, ended []string
	left := map[string][]uint64{}
	for _, r := range s.Migrations {
		guest := cmp.Or(r.Guest, "-")
		if r.Status != report.Running {
			ended = append(ended, fmt.Sprintf(columns, guest, peerOf(r), r.Status, milliseconds(&r.TotalMS), milliseconds(r.DowntimeMS), cmp.Or(r.Error, savedBy(r))))
			continue
		}
		key, remaining := r.Role+r.ID, "-"
		left[key] = b.left[key]
		if r.RemainingBytes != nil {
			left[key], remaining = append(left[key][max(0, len(left[key])+1-graphWidth):], *r.RemainingBytes), humanize.IBytes(*r.RemainingBytes)
		}
		row := fmt.Sprintf(columns, guest, peerOf(r), r.Phase, remaining, perSecond(r.Rate), outlook(r))
		details := join(", ", fmt.Sprint("pass ", max(r.Pass, 1)), "dirty "+perSecond(r.DirtyRate), strings.TrimPrefix(limitOf(r), "limited "), savedBy(r))
		if r.Phase == report.PhaseDisks {
			details = humanize.IBytes(r.BytesDisk) + " of disks so far"
		}
		brief, full = append(brief, row), append(full, row)
		if !r.Waiting {
			full = append(full, fmt.Sprintf("  %-*s %s", graphWidth, graph(left[key]), details))
		}
		full = append(full, adviceLines(r)...)
	}
	b.left = left

	lines := []string{headline(s)}
	if len(brief) > 0 {
		lines = append(lines, fmt.Sprintf(columns, "DOMAIN", "PEER", "PHASE", "LEFT", "RATE", "OUTLOOK"))
	}
	if len(lines)+len(full) > height {
		full = brief
	}
	lines = append(lines, full...)
	if room := height - len(lines) - 2; room > 0 && len(ended) > 0 {
		lines = append(lines, "", fmt.Sprintf(columns, "ENDED", "PEER", "STATUS", "TIME", "DOWNTIME", ""))
		lines = append(lines, ended[:min(room, len(ended))]...)
	}
	return lines
}

// graph draws a column for each value, against the greatest.
func graph(values []uint64) string {
	levels := []rune("▁▂▃▄▅▆▇█")
	var drawn []rune
	for _, v := range values {
		drawn = append(drawn, levels[int(float64(v)/float64(max(1, slices.Max(values)))*float64(len(levels)-1)+0.5)])
	}
	return string(drawn)
}
