package qemu_test

import (
	"encoding/json"
	"regexp"
	"slices"
	"syscall"
	"testing"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

var phaseChange = regexp.MustCompile(`msg="phase changed".* to=(\w+)`)

// wantPhases checks that a proxy has logged the phases in order, among others, and
// that its report has the last one.
func wantPhases(t *testing.T, proxy *lab.Process, want ...string) {
	t.Helper()
	var r map[string]any
	lab.Check(t, json.Unmarshal([]byte(proxy.Output()), &r))
	if last := want[len(want)-1]; r["phase"] != last {
		t.Errorf("the %v's report has the phase %v, not %s", r["role"], r["phase"], last)
	}
	var logged []string
	for _, match := range phaseChange.FindAllStringSubmatch(proxy.Log(), -1) {
		if slices.Contains(want, match[1]) {
			logged = append(logged, match[1])
		}
	}
	if !slices.Equal(logged, want) {
		t.Errorf("of the phases %v, the %v has logged %v", want, r["role"], logged)
	}
}

func TestLogsAndReportsTellThePhase(t *testing.T) {
	t.Parallel()
	g := small(lab.Guest{})
	for _, w := range []way{byQMP, bySockets} {
		run(t, "a success ends in done with "+w.String(), func(t *testing.T) {
			s := w.start(t, lab.Proxies{}, g.Boot(t), g.Await(t))
			lab.Completed(t, s.sender, s.receiver)
			wantPhases(t, s.sender, "placing", "committed", "done")
			wantPhases(t, s.receiver, "placing", "committed", "done")
		})
		run(t, "a failure ends in failed with "+w.String(), func(t *testing.T) {
			s := w.start(t, lab.Proxies{}, g.Boot(t), g.Await(t), firstPass)
			s.at(firstPass, func() { s.sender.Signal(syscall.SIGINT) })
			s.staysAtTheSource("interrupted")
			wantPhases(t, s.sender, "placing", "failed")
			wantPhases(t, s.receiver, "placing", "failed")
		})
	}
}
