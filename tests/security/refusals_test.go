package security

import (
	"crypto/tls"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// turnedAway runs a sender that must fail, and leave its guest alone.
func turnedAway(t *testing.T, from *lab.VM, address string, flags []string, says ...string) {
	t.Helper()
	lab.Proxies{Send: flags}.StartSender(t, address, "--qmp", from.QMP).Expect(1, says...)
	if state, migration := from.State(), from.Migration().Status; state != "running" || migration != "" {
		t.Fatalf("the source QEMU is %s, and its migration %q", state, migration)
	}
}

func with(dir string, more ...string) []string { return append([]string{"--tls-dir", dir}, more...) }

func TestStrangersAreRefusedAndThenAFriendMigrates(t *testing.T) {
	t.Parallel()
	ca := newAuthority(t)
	own, friend, revoked := ca.host("hostb"), ca.host("a.friends"), ca.host("revoked.friends")
	ca.revoke(revoked+"/client-cert.pem", own)
	from, to := small.Boot(t), small.Await(t)
	receiver, address := lab.Proxies{Receive: with(own, "--allowed-peers", "*.friends")}.StartReceiver(t, "--qmp", to.QMP)
	logs := func(cause string) { receiver.AwaitLog("handshake failed.*" + regexp.QuoteMeta(cause)) }

	const badCertificate = "it refused this side's certificate"
	for _, c := range []struct {
		name, says, logged string
		flags              []string
	}{
		{"no TLS", "give the source --tls-dir", "the destination requires a certificate", nil},
		{"another CA", badCertificate, "unknown authority", with(ca.impostor("b.friends"))},
		{"expired", badCertificate, "expired", with(ca.expiredHost("old.friends"))},
		{"revoked", badCertificate, "has been revoked", with(revoked)},
		{"not in allowed-peers", "not in the destination's allowed-peers", "a.friends.not", with(ca.host("a.friends.not"))},
	} {
		t.Run(c.name, func(t *testing.T) {
			turnedAway(t, from, address, c.flags, c.says)
			logs(c.logged)
		})
	}

	old, borrowed := showing(t, friend), showing(t, friend)
	old.MaxVersion = tls.VersionTLS12
	borrowed.Certificates[0].PrivateKey = showing(t, own).Certificates[0].PrivateKey
	for _, c := range []struct {
		name, alert, logged string
		config              *tls.Config
	}{
		{"no certificate", "certificate required", "didn't provide a certificate", &tls.Config{InsecureSkipVerify: true}},
		{"TLS 1.2", "protocol version not supported", "unsupported versions", old},
		{"a friend's certificate without its key", "error decrypting message", "invalid signature", borrowed},
	} {
		t.Run(c.name, func(t *testing.T) {
			_, err := greet(t, address, c.config, rdmaproto.Hello{})
			lab.Contains(t, fmt.Sprint(err), c.alert)
			logs(c.logged)
		})
	}
	t.Run("another protocol", func(t *testing.T) {
		conn := dial(t, address)
		_, _ = io.WriteString(conn, "GET / HTTP/1.0\r\n\r\n")
		if reply, _ := io.ReadAll(conn); strings.Contains(string(reply), "secret") {
			t.Errorf("it was welcomed: %q", reply)
		}
		logs("not a qrdma-proxy")
	})

	sender := lab.Proxies{Send: with(friend)}.StartSender(t, address, "--qmp", from.QMP)
	lab.Completed(t, sender, receiver)
	lab.Arrived(t, from, to)
}

// A hello that is not TLS must not get a session, whatever its first byte.
func TestPlainTextNeverGetsPastCertificates(t *testing.T) {
	t.Parallel()
	own := newAuthority(t).host("hostb")
	_, address := startReceiver(t, with(own)...)
	session := openSession(t, address, showing(t, own))
	for _, hello := range []rdmaproto.Hello{{}, {Check: true}, {Join: token(session, 1, 1)}} {
		lab.Contains(t, answer(t, address, nil, hello).Refusal, "requires a certificate")
	}
}

func TestASourceRefusesAFalseDestination(t *testing.T) {
	t.Parallel()
	ca := newAuthority(t)
	own, good, revoked := ca.host("hosta"), ca.host("hostb"), ca.host("revoked")
	ca.revoke(revoked+"/server-cert.pem", own)
	from := small.Boot(t)
	for _, c := range []struct{ name, dir, dialled, says string }{
		{"another CA", ca.impostor("hostb"), "127.0.0.1", "unknown authority"},
		{"expired", ca.expiredHost("old"), "127.0.0.1", "expired"},
		{"revoked", revoked, "127.0.0.1", "has been revoked"},
		{"wrong name", good, "localhost", `is for ["hostb" "127.0.0.1"], not "localhost"`},
	} {
		t.Run(c.name, func(t *testing.T) {
			_, address := startReceiver(t, with(c.dir)...)
			turnedAway(t, from, strings.Replace(address, "127.0.0.1", c.dialled, 1), with(own), c.says, "server-cert.pem must be")
			openSession(t, address, showing(t, own))
		})
	}
	t.Run("no TLS", func(t *testing.T) {
		_, address := startReceiver(t)
		turnedAway(t, from, address, with(own), "it runs with --insecure")
		openSession(t, address, nil)
	})
}

func TestNothingStartsWithoutAChoiceOfSecurity(t *testing.T) {
	t.Parallel()
	empty := lab.TempDir(t, "")
	for _, command := range [][]string{
		{"receive", "--listen", "127.0.0.1:0", "--to", "unix:" + empty + "/none"},
		{"send", "--peer", "127.0.0.1:0", "--from", "unix:" + empty + "/none"},
		{"serve", "--listen", "127.0.0.1:0", "--socket-dir", empty + "/run", "--config", "/dev/null"},
	} {
		for flags, says := range map[string][]string{
			"--tls-dir " + empty:               {"no certificates", "qrdma-proxy certs", "--insecure"},
			"--insecure --require-encryption":  {"require-encryption needs certificates"},
			"--insecure --allowed-peers hosta": {"allowed-peers needs certificates"},
		} {
			p := lab.Start(t, slices.Concat([]string{lab.Binary}, command, strings.Fields(flags))...)
			if p.Expect(2, says...); strings.Contains(p.Log(), "listening") {
				t.Errorf("%s %s has listened", command[0], flags)
			}
		}
	}
}

func TestARunningGuestIsNoTarget(t *testing.T) {
	t.Parallel()
	running := small.Boot(t)
	receiver := lab.Start(t, lab.Proxies{}.Command("receive", "--listen", "127.0.0.1:0", "--qmp", running.QMP)...)
	receiver.Expect(1, "is not waiting for a migration: its state is running")
	running.AwaitRunning()
}

// The receiver has looked at its QEMU long before the source comes.
func TestAGuestThatHasArrivedMeanwhileIsNoTarget(t *testing.T) {
	t.Parallel()
	first, second, to := small.Boot(t), small.Boot(t), small.Start(t, "-incoming", "defer")
	receiver, address := lab.Proxies{}.StartReceiver(t, "--qmp", to.QMP)
	direct := lab.Args{"uri": "unix:" + to.Path("direct")}
	to.Do("migrate-incoming", direct)
	first.Do("migrate", direct)
	to.AwaitRunning()

	turnedAway(t, second, address, nil, "the destination QEMU is not waiting for a migration")
	receiver.Expect(1)
	if state := to.State(); state != "running" {
		t.Fatalf("the guest that was there is %s", state)
	}
	to.AwaitRunning()
}
