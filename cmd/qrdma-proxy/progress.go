package main

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/qrdma/qrdma-proxy/internal/report"
)

// showProgress keeps some lines at the foot of a terminal, until stop is called.
func showProgress(lines func() []string) (stop func()) {
	if !screen.isTerminal {
		return func() {}
	}
	stopped := make(chan struct{})
	var drawing sync.WaitGroup
	drawing.Go(func() {
		defer screen.set(nil)
		for {
			select {
			case <-stopped:
				return
			case <-time.After(100 * time.Millisecond):
				screen.set(lines())
			}
		}
	})
	return func() {
		close(stopped)
		drawing.Wait()
	}
}

func progressLines(r report.Report) []string {
	moved := r.Moved()
	switch {
	case r.Waiting:
		return adviceLines(r)
	case r.Status != report.Running || moved == 0:
		return nil
	case r.Phase == report.PhaseDisks:
		return []string{join("  ", bar(r, 20), humanize.IBytes(moved), perSecond(r.Rate), outlook(r)), join(", ", "copying disks", leftOf(r))}
	}
	return append([]string{
		join("  ", bar(r, 20), humanize.IBytes(moved), perSecond(r.Rate), fmt.Sprint("pass ", max(r.Pass, 1)), outlook(r)),
		join(", ", r.Phase, leftOf(r), "dirtying "+perSecond(r.DirtyRate), limitOf(r), savedBy(r)),
	}, adviceLines(r)...)
}

// adviceLines breaks the advice so that it fits 80 columns.
func adviceLines(r report.Report) []string {
	if cause, remedy, _ := strings.Cut(r.Advice, "; "); r.Waiting {
		return []string{"  " + cause + ";", "  " + remedy}
	}
	first, rest, _ := strings.Cut(r.Advice, ", or ")
	switch {
	case first == "":
		return nil
	case rest == "":
		return []string{"  " + first}
	}
	return []string{"  " + first + ",", "  or " + rest}
}

// bar shows the share of the guest's memory and copied disks that the destination has as they are now.
// So it goes back when a pass begins, and is never full for a guest that does not converge.
func bar(r report.Report, width uint64) string {
	var total, done uint64
	for _, b := range r.Blocks {
		total += b.Size
	}
	total = max(total, r.TotalBytes)
	if r.RemainingBytes != nil {
		done = total - min(total, *r.RemainingBytes)
	} else if r.Pass <= 1 {
		done = r.Moved() + r.BytesZero
	}
	filled := min(width-1, done/max(1, total/width))
	if total == 0 {
		filled = 0
	}
	return fmt.Sprintf("[%-*s]", width, strings.Repeat("#", int(filled)))
}

// join leaves out the parts that are empty.
func join(separator string, parts ...string) string {
	return strings.Join(slices.DeleteFunc(parts, func(part string) bool { return part == "" }), separator)
}

func perSecond(bytes uint64) string { return humanize.IBytes(bytes) + "/s" }

// roughly rounds up to seconds, so that what has not ended never has none left.
func roughly(d time.Duration) string { return (d + time.Second).Truncate(time.Second).String() }

func milliseconds(ms *int64) string {
	if ms == nil {
		return "-"
	}
	d := time.Duration(*ms) * time.Millisecond
	if d > 10*time.Second {
		d = d.Round(time.Second)
	}
	return d.String()
}

// outlook says when a running migration will end, or why that cannot be told.
func outlook(r report.Report) string {
	switch {
	case r.Waiting:
		return "waits its turn"
	case r.OutageMS > 0:
		return "link down " + roughly(time.Duration(r.OutageMS)*time.Millisecond)
	case r.NotConverging:
		return "not converging"
	case r.EtaMS != nil:
		return roughly(time.Duration(*r.EtaMS)*time.Millisecond) + " to go"
	}
	return ""
}

func leftOf(r report.Report) string {
	if r.RemainingBytes == nil {
		return ""
	}
	return humanize.IBytes(*r.RemainingBytes) + " left"
}

func limitOf(r report.Report) string {
	if r.LimitedBy == "" {
		return ""
	}
	return "limited by " + r.LimitedBy
}

func savedBy(r report.Report) string {
	if r.Saved() == 0 {
		return ""
	}
	return humanize.IBytes(r.Saved()) + " saved"
}
