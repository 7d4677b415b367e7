package redirect

import (
	"maps"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"
)

func addresses(list string) (addrs []netip.Addr) {
	for text := range strings.FieldsSeq(list) {
		addrs = append(addrs, netip.MustParseAddr(text))
	}
	return addrs
}

func TestAPeerCannotClaimWhatIsAnothers(t *testing.T) {
	got := owners(map[string]*peer{
		"b": {resolved: addresses("192.0.2.2"), claimed: addresses("192.0.2.2 2001:db8::2 10.0.0.1 192.168.122.1")},
		"c": {resolved: addresses("::ffff:192.0.2.3"), claimed: addresses("192.0.2.2 10.0.0.1 127.0.0.1 224.0.0.1 0.0.0.0")},
	}, addresses("192.0.2.1 192.168.122.1"))
	want := map[netip.Addr]string{}
	for text, name := range map[string]string{"192.0.2.2": "b", "2001:db8::2": "b", "192.0.2.3": "c", "10.0.0.1": ""} {
		want[netip.MustParseAddr(text)] = name
	}
	if !maps.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestALeaseIsRenewedOnlyWhileItIsOfUse(t *testing.T) {
	address := addresses("198.51.100.77")
	for name, c := range map[string]struct {
		silent, carrying, draining, stopped, guard bool
		leased                                     bool
	}{
		"a peer that answers":                 {leased: true},
		"a silent peer":                       {silent: true},
		"a silent peer with a migration":      {silent: true, carrying: true, leased: true},
		"a drain":                             {draining: true},
		"a drain with a migration":            {draining: true, carrying: true, leased: true},
		"a drain under the guard":             {draining: true, guard: true, leased: true},
		"a daemon that stops under the guard": {stopped: true, guard: true},
	} {
		p := &peer{resolved: address, answered: time.Now()}
		if c.silent {
			p.answered = time.Now().Add(-leaseTime)
		}
		r := &Redirect{
			Carrying: func(string) bool { return c.carrying }, peers: map[string]*peer{"b": p},
			settings: Settings{Guard: c.guard}, draining: c.draining, stopped: c.stopped,
		}
		if got := r.plan(); slices.Equal(got.peers, address) != c.leased || slices.Equal(got.guarded, address) != c.guard {
			t.Errorf("%s: the rules are %+v", name, got)
		}
	}
}
