package main

import (
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/qrdma/qrdma-proxy/internal/report"
)

// showProgress draws a bar on a terminal, until stop is called.
func showProgress(latest func() report.Report) (stop func()) {
	if !screen.isTerminal {
		return func() {}
	}
	stopped := make(chan struct{})
	var drawing sync.WaitGroup
	drawing.Go(func() {
		defer screen.set("")
		for {
			select {
			case <-stopped:
				return
			case <-time.After(100 * time.Millisecond):
				screen.set(progressLine(latest()))
			}
		}
	})
	return func() {
		close(stopped)
		drawing.Wait()
	}
}

// progressLine fills the bar during the first pass. How many follow is up to the guest.
func progressLine(r report.Report) string {
	const width = 20
	moved := r.BytesDirect + r.BytesRelayed
	if r.Status != report.Running || moved == 0 {
		return ""
	}
	var total uint64
	for _, b := range r.Blocks {
		total += b.Size
	}
	var filled int
	if r.Pass > 1 {
		filled = width
	} else if total > 0 {
		filled = int(min(width, (moved+r.BytesZero)*width/total))
	}
	return fmt.Sprintf("[%-*s] %s  %s/s  pass %d  dirtying %s/s", width, strings.Repeat("#", filled),
		humanize.IBytes(moved), humanize.IBytes(r.Rate), max(r.Pass, 1), humanize.IBytes(r.DirtyRate))
}
