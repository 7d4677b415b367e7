package daemon_test

import (
	"os"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/daemon"
	"github.com/qrdma/qrdma-proxy/internal/report"
)

// historyAfter runs a daemon on a history file, and returns what its status shows.
func (f folder) historyAfter(content []byte) []report.Report {
	check(f.T, os.WriteFile(f.path("history.json"), content, 0o600))
	_, err := f.start()
	check(f.T, err)
	status, err := daemon.ReadStatus(f.Context(), f.dir)
	check(f.T, err)
	return status.Migrations
}

// Users keep such files: never change the one in testdata.
func TestAHistoryOfVersion1OpensWhole(t *testing.T) {
	content, err := os.ReadFile("testdata/history-v1.json")
	check(t, err)
	got := newFolder(t).historyAfter(content)
	if len(got) != 2 {
		t.Fatalf("the history is %+v", got)
	}
	if cut := got[0]; cut.Guest != "vm2" || cut.Status != report.Failed || !cut.OutcomeUnknown {
		t.Errorf("a migration that the daemon did not outlive: %+v", cut)
	}
	if r := got[1]; r.Guest != "vm1" || r.Status != report.Completed || *r.DowntimeMS != 41 || r.BytesDirect != 22<<20 || r.Blocks[0].Name != "pc.ram" {
		t.Errorf("a completed migration: %+v", r)
	}
}

func TestAHistoryThatCannotBeReadIsKept(t *testing.T) {
	for content, keptAs := range map[string]string{
		`{"version":2,"data":{"another":"shape"}}`: "history.json",
		`{"version":1,"data":[{"id":"a`:            "history.json.damaged",
	} {
		f := newFolder(t)
		if got := f.historyAfter([]byte(content)); len(got) != 0 {
			t.Errorf("%s gives %+v", content, got)
		}
		if kept, err := os.ReadFile(f.path(keptAs)); string(kept) != content {
			t.Errorf("%s has become %q, %v", content, kept, err)
		}
	}
}
