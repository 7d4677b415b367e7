package migrate

import (
	"slices"
	"testing"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/host/virt"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

func TestGuestsAreSpreadByFreeMemory(t *testing.T) {
	with := func(name string, free, huge uint64) *target {
		return newTarget(config.Peer{Name: name}, rdmaproto.Answer{FreeMemory: free, FreeHugeMemory: huge})
	}
	full, sparse, huge := virt.Memory{Size: 4, Resident: 4}, virt.Memory{Size: 16, Resident: 1}, virt.Memory{Size: 4, Resident: 4, HugePages: true}
	for name, c := range map[string]struct {
		targets []*target
		guests  []virt.Memory
		want    []string
	}{
		"the most room first, and none beyond it": {[]*target{with("b", 5, 0), with("c", 10, 0)}, []virt.Memory{full, full, full, full}, []string{"c", "c", "b", ""}},
		"a sparse guest fits, and may grow":       {[]*target{with("b", 8, 0), with("c", 7, 0)}, []virt.Memory{sparse, full, full}, []string{"b", "c", "b"}},
		"huge pages are apart":                    {[]*target{with("b", 99, 0), with("c", 0, 4)}, []virt.Memory{huge, huge, full}, []string{"c", "", "b"}},
	} {
		e := Evacuation{targets: c.targets}
		var got []string
		for _, m := range c.guests {
			g := &guest{memory: m}
			e.assign(g, func(*target) bool { return true })
			got = append(got, g.Peer)
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestTheTimeLeftIncludesTheQueue(t *testing.T) {
	running := Domain{Status: Running, Report: &report.Report{Rate: 100, EtaMS: new(int64(4000))}}
	stuck := Domain{Status: Running, Report: &report.Report{Rate: 100, NotConverging: true}}
	queued := Domain{Status: Queued, resident: 1000}
	for want, domains := range map[time.Duration][]Domain{
		4 * time.Second:  {running, {Status: Moved, resident: 1000}},
		14 * time.Second: {running, queued},
		9 * time.Second:  {running, running, queued},
		0:                {running, stuck},
	} {
		if got, known := (Summary{Domains: domains}).TimeLeft(); got != want || known != (want > 0) {
			t.Errorf("got %v, %t; want %v", got, known, want)
		}
	}
}

func TestADomainThatMayBeAnywhereDecidesTheResult(t *testing.T) {
	result := func(statuses ...string) error {
		var s Summary
		for _, status := range statuses {
			s.Domains = append(s.Domains, Domain{Status: status})
		}
		return s.Err()
	}
	if err := result(Moved, Gone); err != nil {
		t.Errorf("an empty host gives %v", err)
	}
	if err := result(Moved, Left); err == nil || handover.IsUnknown(err) {
		t.Errorf("a domain that is left gives %v", err)
	}
	if err := result(Left, Unknown); !handover.IsUnknown(err) {
		t.Errorf("a domain that may be anywhere gives %v", err)
	}
}
