package config

import (
	"crypto/x509"
	"net"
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

// authorize returns what a daemon with these settings says to a certificate. A name that
// begins with CN= is the common name, and any other an alternative name.
func authorize(t *testing.T, g given, name string) error {
	t.Helper()
	cert := new(x509.Certificate)
	if common, ok := strings.CutPrefix(name, "CN="); ok {
		cert.Subject.CommonName = common
	} else if ip := net.ParseIP(name); ip != nil {
		cert.IPAddresses = []net.IP{ip}
	} else {
		cert.DNSNames = []string{name}
	}
	server, _ := g.mustLoad(t).DaemonServer()
	if server.Authorize == nil {
		return nil
	}
	return server.Authorize(cert)
}

func TestADaemonTakesTheCertificatesOfItsPeersAndNoOthers(t *testing.T) {
	for peer, c := range map[string]struct{ taken, refused string }{
		"hostb":                       {"hostb HOSTB hostb.example.org CN=HostB.example.org", "hostc hostbb a.hostb *.example.org CN= CN=*"},
		"HostB.Example.org.":          {"hostb.example.org hostb *.example.org CN=hostb", "hostb.example.net hostb.example.org.net *.example.net *.org"},
		"hostb=hostb.example.org":     {"hostb hostb.example.org *.example.org", "hostb.example.net"},
		"hostb=mig-b.example.org:1":   {"hostb mig-b hostb.example.org mig-b.example.org", "hostb.example.net mig-b.example.net"},
		"hostb.example.org=hostb":     {"hostb hostb.example.org", "hostb.example.net"},
		"hostb.example.org=192.0.2.2": {"192.0.2.2 CN=192.0.2.2 hostb", "192.0.2.3 192 hostb.example.net"},
		"hostb=192.0.2.2":             {"192.0.2.2 hostb.example.org", "192.0.2.22 *.0.2.2"},
		"b=[2001:DB8:0::2]:1":         {"2001:db8::2", "2001:db8::3"},
		"b=[fe80::2%eth0.7]:1":        {"fe80::2", "fe80::3"},
		"b=:1":                        {"b", "CN="},
	} {
		g := given{flags: "--peers other," + peer}
		for name := range strings.FieldsSeq(c.taken) {
			if err := authorize(t, g, name); err != nil {
				t.Errorf("%s: %v", peer, err)
			}
		}
		for name := range strings.FieldsSeq(c.refused) {
			if err := authorize(t, g, name); err == nil || !strings.Contains(err.Error(), "to peers in /etc/qrdma/qrdma.yaml") {
				t.Errorf("%s, a certificate for %s: %v", peer, name, err)
			}
		}
	}
}

func TestThePeersAreOnlyTheDefaultOfADaemonWithCertificates(t *testing.T) {
	for flags, taken := range map[string]bool{
		"":                              true,
		"--peers a":                     false,
		"--peers a --allowed-peers=":    false,
		"--peers a --allowed-peers *":   true,
		"--peers a --allowed-peers b":   true,
		"--peers a,b --allowed-peers a": false,
		"--peers a --insecure":          true,
	} {
		if err := authorize(t, given{flags: flags}, "b"); (err == nil) != taken {
			t.Errorf("%s: %v", flags, err)
		}
	}
	same(t, authorize(t, given{flags: "--peers a --allowed-peers *"}, "CN=rack 1/host 2"), nil)
	if receive, _ := (given{flags: "--peers a"}).mustLoad(t).Server(); receive.Authorize != nil {
		t.Error("receive takes only the peers")
	}
}
