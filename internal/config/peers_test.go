package config

import (
	"strings"
	"testing"
)

func TestEveryUsualSpellingOfAnAddressWorks(t *testing.T) {
	for typed, want := range map[string]string{
		"hostb": "hostb:49300", "hostb.example.org.:1": "hostb.example.org.:1", "192.0.2.2": "192.0.2.2:49300",
		"2001:db8::2": "[2001:db8::2]:49300", "[2001:db8::2]": "[2001:db8::2]:49300", "[2001:db8::2]:1": "[2001:db8::2]:1",
		"[fe80::2%eth0]:49300": "[fe80::2%eth0]:49300", "fe80::2%eth0": "[fe80::2%eth0]:49300", "tcp://[fe80::2%25eth0]:1": "[fe80::2%eth0]:1",
		"tcp://hostb:1/": "hostb:1", "tcp://hostb": "hostb:49300", "tcp:hostb:1": "hostb:1", ":1": ":1", "*:1": ":1",
	} {
		if got, err := parseAddress(typed); got != want || err != nil {
			t.Errorf("%s gives %q, %v", typed, got, err)
		}
	}
	for _, typed := range []string{"49300", "hostb:port", "hostb:65536", "http://hostb", "host b", "[fe80::2%eth0:1", "hostb:1/path"} {
		if got, err := parseAddress(typed); err == nil || !strings.Contains(err.Error(), "is not HOST:PORT") {
			t.Errorf("%s gives %q, %v", typed, got, err)
		}
	}
}

func TestAHostFindsItselfAmongItsPeers(t *testing.T) {
	for peer, own := range map[string]bool{
		"HostA=203.0.113.99":             true,
		"hosta.example.org=127.0.0.1":    true,
		"127.0.0.1":                      true,
		"storage=127.0.0.1":              true,
		"hosta.example.net=203.0.113.99": false, // a host of another domain
		"beside=127.0.0.1:49301":         false, // another daemon on this host
		"hostb=203.0.113.99":             false,
	} {
		cluster := given{flags: "--name hosta --peers " + peer}.mustLoad(t).Cluster(t.Context())
		if (len(cluster.Others) == 0) != own {
			t.Errorf("%s: %+v", peer, cluster)
		}
	}
}

func TestAMistypedPeerIsNeverTakenForThisHost(t *testing.T) {
	c := given{flags: "--name hosta --peers hosta=127.0.0.1,node7.example.org=203.0.113.99"}.mustLoad(t)
	_, err := c.PeerNamed("hosts")
	refused(t, err, `did you mean "node7.example.org"`)
	for _, name := range []string{"node7", "NODE7.example.org.", "203.0.113.99"} {
		p, err := c.PeerNamed(name)
		same(t, []any{p.Name, err}, []any{"node7.example.org", nil})
	}
	_, err = given{flags: "--name hosta --peers hosta=127.0.0.1"}.mustLoad(t).PeerNamed("hostb")
	refused(t, err, "no other host is configured")
}

func TestTheProxiesOwnPortCannotBeRedirected(t *testing.T) {
	_, err := given{flags: "--redirect --peers hostb:49200"}.load(t)
	refused(t, err, "lies in redirect-ports")
}
