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

func TestGuestsAreSpreadByTheMemoryThatTheyMayUse(t *testing.T) {
	with := func(name string, available, unpromised, huge uint64) *target {
		return newTarget(&site{Peer: config.Peer{Name: name}}, rdmaproto.Answer{FreeMemory: available, UnpromisedMemory: unpromised, FreeHugeMemory: huge})
	}
	full, sparse, huge := virt.Memory{Size: 4, Resident: 4}, virt.Memory{Size: 16, Resident: 1}, virt.Memory{Size: 4, Resident: 4, HugePages: true}
	for name, c := range map[string]struct {
		targets    []*target
		overcommit bool
		guests     []virt.Memory
		want       []string
	}{
		"the most room first, and none beyond it":  {[]*target{with("b", 5, 5, 0), with("c", 10, 10, 0)}, false, []virt.Memory{full, full, full, full}, []string{"c", "c", "b", ""}},
		"a peer's untouched guest takes its room":  {[]*target{with("b", 23, 3, 0), with("c", 5, 5, 0)}, false, []virt.Memory{full, full}, []string{"c", ""}},
		"a sparse guest needs all that it may use": {[]*target{with("b", 8, 8, 0), with("c", 17, 17, 0)}, false, []virt.Memory{sparse, sparse, full}, []string{"c", "", "b"}},
		"overcommitted, it needs what it has":      {[]*target{with("b", 8, 8, 0), with("c", 7, 7, 0)}, true, []virt.Memory{sparse, full, full, full}, []string{"b", "c", "b", ""}},
		"huge pages are apart":                     {[]*target{with("b", 99, 99, 0), with("c", 0, 0, 4)}, true, []virt.Memory{huge, huge, full}, []string{"c", "", "b"}},
	} {
		var got []string
		for _, m := range c.guests {
			fitting := slices.DeleteFunc(ranked(c.targets, m), func(t *target) bool { return t.holds(m, c.overcommit) != nil })
			if len(fitting) == 0 {
				got = append(got, "")
				continue
			}
			fitting[0].book(m, 1)
			got = append(got, fitting[0].Name)
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestTheWayBackIsLikeTheWayOut(t *testing.T) {
	for _, c := range [][3]string{
		{"qemu+ssh://root@hostb:2222/system?keyfile=/k", "hosta", "qemu+ssh://root@hosta:2222/system?keyfile=/k"},
		{"qemu+tls://[2001:db8::2]/system", "2001:db8::1", "qemu+tls://[2001:db8::1]/system"},
	} {
		if got := withHost(c[0], c[1]); got != c[2] {
			t.Errorf("%s gives %s", c[0], got)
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
