package doctor

import (
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/session"
)

func TestEachLimitHasItsOwnAdvice(t *testing.T) {
	const gbit = 1e9 / 8
	const written, writtenStrictly, staged = 0, 1, 2
	all := func(l *Link, rate uint64) {
		for i := range l.Rates {
			l.Rates[i].OneLane, l.Rates[i].AllLanes, l.Rates[i].worst = rate, rate, rate
		}
	}
	for want, change := range map[string]func(*config.Config, *Link){
		"no setting would help": func(*config.Config, *Link) {},
		"strict-ordering: true": func(_ *config.Config, l *Link) {
			all(l, 85*gbit)
			l.Rates[writtenStrictly].AllLanes, l.Rates[writtenStrictly].worst = 120*gbit, 110*gbit
		},
		"strict-ordering: false": func(c *config.Config, l *Link) {
			all(l, 85*gbit)
			c.StrictOrdering, l.Rates[written].AllLanes, l.Rates[written].worst = true, 120*gbit, 110*gbit
		},
		"raise max-bandwidth": func(c *config.Config, l *Link) { all(l, gbit); c.MaxBandwidth = gbit },
		"max-window: 1193MiB": func(_ *config.Config, l *Link) { all(l, 30*gbit); l.RoundTripUS = 50_000 },
		"lossless class":      func(_ *config.Config, l *Link) { all(l, 30*gbit) },
		// One lucky sample decides nothing, and a migration has several lanes however many channels it has.
		"the link itself": func(_ *config.Config, l *Link) {
			l.Rates[writtenStrictly].AllLanes, l.Rates[written].OneLane = 130*gbit, 30*gbit
		},
		"shared memory":    func(_ *config.Config, l *Link) { l.Rates[staged].AllLanes = 40 * gbit },
		"preallocate":      func(_ *config.Config, l *Link) { l.Cores = 8 },
		"give guests huge": func(_ *config.Config, l *Link) { l.Cores = 2 },
	} {
		c := new(config.Config)
		link := &Link{Transport: session.RDMA, Cores: 64, PortRate: 100 * gbit, Window: 256 << 20, RoundTripUS: 100, PinResident: 50 * gbit, PinHoles: 7 * gbit,
			Rates: []Rate{{}, {Strict: true}, {Staged: true}, {Staged: true, Strict: true}}}
		all(link, 95*gbit)
		change(c, link)
		var f Findings
		if f.advise(c, link); len(f) != 1 || !strings.Contains(f[0].Detail+f[0].Remedy, want) {
			t.Errorf("want only %q: %+v", want, f)
		}
	}
}

// This host pins slowly and has few cores, which matters only where a NIC writes guest memory.
func TestAnEncryptedLinkGetsNoAdviceOnPinning(t *testing.T) {
	const gbit = 1e9 / 8
	for rate, want := range map[uint64]string{95 * gbit: "no setting would help", 30 * gbit: "the CPUs encrypt"} {
		link := &Link{Transport: session.RDMA, Encrypted: true, Cores: 2, PortRate: 100 * gbit, Window: 256 << 20, PinResident: gbit, PinHoles: gbit,
			Rates: []Rate{{Staged: true, OneLane: rate, AllLanes: rate}, {Staged: true, Strict: true, OneLane: rate, AllLanes: rate}}}
		var f Findings
		f.advise(new(config.Config), link)
		if len(f) != 1 || !strings.Contains(f[0].Detail+f[0].Remedy, want) {
			t.Errorf("want only %q: %+v", want, f)
		}
	}
}
