package main

import (
	"fmt"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/qrdma/qrdma-proxy/internal/daemon"
	"github.com/qrdma/qrdma-proxy/internal/report"
)

func TestEveryLiveMigrationOfAFullDaemonFitsTheScreen(t *testing.T) {
	const width, height = 80, 23
	for _, live := range []int{1, 5, 16} {
		var s daemon.Status
		for i := range live + 64 {
			r := report.Report{ID: fmt.Sprint(i), Role: report.Destination, Peer: "compute-17.example.org", Guest: "ended", Status: report.Completed}
			if i < live {
				r.Guest, r.Status, r.Phase, r.NotConverging = fmt.Sprintf("live%02d-with-a-long-name", i), report.Running, "committed", true
				r.RemainingBytes, r.Rate = new(uint64(1000<<30)), 1000<<20
			}
			s.Migrations = append(s.Migrations, r)
		}
		lines := new(board).draw(s, height)
		screen := strings.Join(lines, "\n")
		if len(lines) > height || strings.Count(screen, "not converging") != live || !strings.HasPrefix(lines[2], "live00") {
			t.Errorf("with %d live migrations:\n%s", live, screen)
		}
		for _, line := range lines {
			if utf8.RuneCountInString(line) > width {
				t.Errorf("too wide: %s", line)
			}
		}
	}
}

func TestTheBarIsNeverFullWhileMemoryIsLeft(t *testing.T) {
	r := report.Report{Blocks: []report.Block{{Size: 1000}}, Pass: 7, BytesDirect: 9000}
	for left, want := range map[uint64]string{1000: "[          ]", 400: "[######    ]", 1: "[######### ]"} {
		r.RemainingBytes = &left
		if got := bar(r, 10); got != want {
			t.Errorf("with %d left, the bar is %s", left, got)
		}
	}
}
