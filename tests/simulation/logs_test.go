package simulation

import (
	"fmt"
	"log/slog"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"
)

// logBuffer keeps the logs of a world, for when it fails.
type logBuffer struct {
	mu   sync.Mutex
	text []byte
}

func (b *logBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.text = fmt.Appendf(b.text, "%s %s", time.Now().Format("04:05.000000"), p)
	return len(p), nil
}

func (w *world) log(party string) *slog.Logger {
	return slog.New(slog.NewTextHandler(&w.logs, &slog.HandlerOptions{ReplaceAttr: func(_ []string, a slog.Attr) slog.Attr {
		if a.Key == slog.TimeKey {
			return slog.String("of", party)
		}
		return a
	}}))
}

var (
	bubble   = regexp.MustCompile(`synctest bubble \d+\b`)
	location = regexp.MustCompile(`\w+/\w+\.go:\d+`)
)

// goroutines says where each goroutine of the caller's world waits, one to a line.
func goroutines() string {
	dump := make([]byte, 4<<20)
	stacks := strings.Split(string(dump[:runtime.Stack(dump, true)]), "\n\n")
	var lines []string
	for _, stack := range stacks[1:] {
		if bubble.FindString(stack) == bubble.FindString(stacks[0]) {
			lines = append(lines, strings.Join(location.FindAllString(stack, 6), " < "))
		}
	}
	slices.Sort(lines)
	return strings.Join(slices.Compact(lines), "\n")
}
