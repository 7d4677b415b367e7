package main

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/qrdma/qrdma-proxy/internal/command/migrate"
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

func TestEachDisplayShowsThatAMigrationWaits(t *testing.T) {
	r := report.Report{
		Role: report.Source, Peer: "hostb", Guest: "vm1", Status: report.Running, Phase: "setup", Waiting: true,
		Advice: "it waits its turn, since compute-17.example.org is at its max-migrations; raise that and reload, or abort the job",
	}
	for name, lines := range map[string][]string{
		"migrate":  progressLines(r),
		"watch":    new(board).draw(daemon.Status{Migrations: []report.Report{r}}, 23),
		"brief":    new(board).draw(daemon.Status{Migrations: []report.Report{r}}, 3),
		"evacuate": batchLines(migrate.Summary{Domains: []migrate.Domain{{Name: r.Guest, Status: migrate.Running, Report: &r}}}),
	} {
		screen := strings.Join(lines, "\n")
		tooWide := slices.ContainsFunc(lines, func(line string) bool { return utf8.RuneCountInString(line) > 80 })
		if tooWide || !strings.Contains(screen, "waits its turn") || strings.Contains(screen, "pass 1") {
			t.Errorf("%s shows:\n%s", name, screen)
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

func TestTheHistoryHasTheTimeOfDayAndIsNarrow(t *testing.T) {
	r := report.Report{
		ID: "abcdefghij", Role: report.Destination, Peer: "hostb", Guest: "database-1", Status: report.Completed, Transport: "tcp",
		Started: time.Now(), BytesDirect: 3 << 20, BytesDisk: 160 << 20, TotalMS: 14_200, DowntimeMS: new(int64(120)),
	}
	var text strings.Builder
	if err := printStatus(&text, daemon.Status{Migrations: []report.Report{r}}); err != nil {
		t.Fatal(err)
	}
	shown := text.String()
	if !regexp.MustCompile(`\d\d:\d\d.* database-1 .* 163 MiB +14s +120ms`).MatchString(shown) || strings.Contains(shown, "TRANSPORT") || strings.Contains(shown, "pinned") {
		t.Errorf("the status is:\n%s", shown)
	}
	for line := range strings.Lines(shown) {
		if len(line) > 84 {
			t.Errorf("too wide: %s", line)
		}
	}
}

func TestTheBarCountsDisksAndMemoryTogether(t *testing.T) {
	r := report.Report{Status: report.Running, Phase: report.PhaseDisks, TotalBytes: 200 << 20, BytesDisk: 50 << 20, RemainingBytes: new(uint64(150 << 20))}
	if lines := progressLines(r); !strings.HasPrefix(lines[0], "[#####     ") {
		t.Errorf("a quarter of the way shows as %q", lines)
	}
	r.Phase, r.Blocks, r.RemainingBytes = "placing", []report.Block{{Size: 100 << 20}}, new(uint64(100<<20))
	if got := bar(r, 10); got != "[#####     ]" {
		t.Errorf("with the disks done, the bar is %s", got)
	}
}
