package main

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"log/slog"
	"os"
	"strings"
	"time"

	"github.com/mattn/go-runewidth"
	"golang.org/x/term"

	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/session"
)

const (
	maxQueued = 1024
	// lastWords is how many writes cover the report, the last error and its cause.
	lastWords  = 8
	eraseLine  = "\r\x1b[K"
	eraseAbove = "\x1b[A\x1b[K"
)

// screen is standard error. On a terminal, its last lines may be a progress bar.
var screen = &console{isTerminal: term.IsTerminal(int(os.Stderr.Fd())), patience: 10 * time.Second}

// console never makes a writer wait, so that a full pipe or a stopped terminal cannot
// hold up a migration. Only print touches the file. When the queue is full the oldest
// write is dropped, because the latest ones say who has the guest.
type console struct {
	isTerminal bool
	patience   time.Duration // how long the end of a command waits for a reader

	state      notify.Cond // guards the fields below
	format     string
	queue      [][]byte
	dropped    int // lines
	bar, shown string
	printing   bool
}

func (c *console) configure(settings *config.Config) {
	c.state.Update(func() { c.format = settings.LogFormat })
	if settings.From.Network == "stdio" { // QEMU's main loop waits for this process to exit
		c.patience = 2 * time.Second
	}
}

// Write queues p, to be printed above the progress bar.
func (c *console) Write(p []byte) (int, error) {
	c.state.Update(func() {
		c.queue = append(c.queue, bytes.Clone(p))
		c.keepLatest(maxQueued)
	})
	return len(p), nil
}

// keepLatest drops all but n writes. The caller holds state.
func (c *console) keepLatest(n int) {
	for len(c.queue) > n {
		c.dropped += bytes.Count(c.queue[0], []byte("\n"))
		c.queue = c.queue[1:]
	}
}

// set replaces the progress bar, which may have several lines.
func (c *console) set(lines []string) {
	width, height := sizeOf(os.Stderr)
	bar := strings.Join(fit(lines, width, height), "\n")
	c.state.Update(func() { c.bar = bar })
}

// sizeOf takes a terminal that does not tell its size for the usual one.
func sizeOf(terminal *os.File) (width, height int) {
	width, height, _ = term.GetSize(int(terminal.Fd()))
	return max(2, cmp.Or(width, 80)), max(2, cmp.Or(height, 24))
}

// fit cuts lines so that none wraps or scrolls off, either of which would defeat redrawing them.
func fit(lines []string, width, height int) (fitted []string) {
	for i, line := range lines {
		if more := len(lines) - i; i == height-2 && more > 1 {
			return append(fitted, fmt.Sprintf("and %d more", more))
		}
		fitted = append(fitted, runewidth.Truncate(session.Printable(line), width-1, ""))
	}
	return fitted
}

func (c *console) hasWork() bool { return len(c.queue) > 0 || c.bar != c.shown }

// print runs until the process exits.
func (c *console) print() {
	for {
		_, _ = os.Stderr.Write(c.next()) // there is nowhere else to report an error
	}
}

// next says that the last write is done, and waits for another.
func (c *console) next() []byte {
	c.state.Lock()
	defer c.state.Unlock()
	c.printing = false
	c.state.Broadcast()
	_ = c.state.Await(context.Background(), c.hasWork)
	c.printing = true

	var text bytes.Buffer
	if c.shown != "" {
		text.WriteString(eraseLine + strings.Repeat(eraseAbove, strings.Count(c.shown, "\n")))
	}
	if c.dropped > 0 {
		slog.New(newHandler(&text, c.format, slog.LevelWarn)).Warn("dropped log lines, since standard error was not read", "lines", c.dropped)
		c.dropped = 0
	}
	if len(c.queue) > 0 {
		text.Write(c.queue[0])
		c.queue = c.queue[1:]
	}
	text.WriteString(c.bar)
	c.shown = c.bar
	return text.Bytes()
}

// flush waits up to limit for all to be printed.
func (c *console) flush(limit time.Duration) {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	_ = c.state.Wait(ctx, func() bool { return !c.hasWork() && !c.printing })
}

// close gives a slow reader half of its time for the backlog, and the rest for the last words.
func (c *console) close() {
	c.flush(c.patience / 2)
	c.state.Update(func() { c.keepLatest(lastWords) })
	c.flush(c.patience / 2)
}

// writeAfter writes to out after what is queued, since both may be one terminal or
// one pipe. Neither can hold up the other for long.
func (c *console) writeAfter(out io.Writer, text []byte) error {
	if out == os.Stderr {
		_, err := c.Write(text)
		return err
	}
	c.flush(time.Second)
	return within(c.patience, func() error {
		_, err := out.Write(text)
		return err
	})
}

// within stops waiting for a write after limit. The write itself cannot be
// interrupted, and ends with the process at the latest.
func within(limit time.Duration, write func() error) error {
	done := make(chan error, 1)
	go func() { done <- write() }()
	select {
	case err := <-done:
		return err
	case <-time.After(limit):
		return fmt.Errorf("nobody has read it for %v", limit)
	}
}
