package main

import (
	"fmt"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/term"

	"github.com/qrdma/qrdma-proxy/internal/report"
)

// screen is standard error. On a terminal, its last line may be a progress bar.
var screen = &statusLine{isTerminal: term.IsTerminal(int(os.Stderr.Fd()))}

type statusLine struct {
	isTerminal bool

	mu   sync.Mutex // guards line, and the terminal
	line string
}

const eraseLine = "\r\x1b[K"

// Write prints p above the status line.
func (s *statusLine) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.line == "" {
		return os.Stderr.Write(p)
	}
	_, err := fmt.Fprintf(os.Stderr, "%s%s%s", eraseLine, p, s.line)
	return len(p), err
}

func (s *statusLine) set(line string) {
	if width, _, err := term.GetSize(int(os.Stderr.Fd())); err == nil && width > 1 {
		line = line[:min(len(line), width-1)]
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if line != s.line {
		s.line = line
		fmt.Fprint(os.Stderr, eraseLine, line)
	}
}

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
