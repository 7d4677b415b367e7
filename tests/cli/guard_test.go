package cli

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// network is a network namespace, which keeps the proxy's rules and routes from this machine.
type network struct {
	*testing.T
	dir   string
	enter []string
}

func newNetwork(t *testing.T) network {
	lab.NeedRoot(t)
	lab.NeedProgram(t, "nft")
	holder := lab.Start(t, "unshare", "--net", "sh", "-c", "ip link set lo up && echo ready >&2 && exec sleep infinity")
	holder.AwaitLog("ready")
	n := network{t, lab.TempDir(t, ""), []string{"nsenter", "--net", "--target", fmt.Sprint(holder.PID())}}
	lab.Run(t, lab.Binary, "certs", "--out", n.dir, "hosta")
	return n
}

// configure writes the config file, with these lines at its end.
func (n network) configure(lines string) {
	const common = "name: hosta\ntls-dir: {dir}/hosta\nsocket-dir: {dir}/run\nlibvirt-socket: {dir}/none\n"
	lab.Check(n, os.WriteFile(n.dir+"/qrdma.yaml", []byte(strings.ReplaceAll(common+lines+"\n", "{dir}", n.dir)), 0o644))
}

// proxy starts a command as the units do, with a state folder.
func (n network) proxy(arguments ...string) *lab.Process {
	command := []string{"env", "STATE_DIRECTORY=" + n.dir + "/state", "QRDMA_CONFIG=" + n.dir + "/qrdma.yaml", lab.Binary}
	return lab.Start(n, slices.Concat(n.enter, command, arguments)...)
}

func (n network) nft(command string) string {
	return lab.Run(n, slices.Concat(n.enter, []string{"nft", command})...)
}

func (n network) isGuarded(want bool) {
	n.Helper()
	if rules := n.nft("list chains"); strings.Contains(rules, "chain refuse") != want {
		n.Fatalf("the guard is in force: %t; the chains are:\n%s", !want, rules)
	}
}

// serveOnce has a daemon start and stop.
func (n network) serveOnce() {
	daemon := n.proxy("serve")
	daemon.AwaitLog("msg=listening")
	daemon.Signal(syscall.SIGTERM)
	daemon.Expect(0)
}

// reboot leaves the files, and no rule.
func (n network) reboot() { n.nft("flush ruleset") }

func TestGuardFollowsTheSettings(t *testing.T) {
	for settings, want := range map[string]bool{
		"redirect: false": false,
		"redirect: true\nrequire-encryption: false": false,
		"redirect: true":           true,
		"redirect: true\nlisen: x": true,
	} {
		t.Run(settings, func(t *testing.T) {
			n := newNetwork(t)
			n.configure(settings)
			p := n.proxy("guard")
			p.Expect(0)
			if n.isGuarded(want); strings.Contains(p.Output(), "is in force") != want {
				t.Errorf("it says %q", p.Output())
			}
			n.proxy("guard", "--lift").Expect(0)
			if rules := n.nft("list ruleset"); rules != "" {
				t.Errorf("these rules are left:\n%s", rules)
			}
		})
	}
}

func TestATypoAndARebootLeaveTheGuardInForce(t *testing.T) {
	for name, c := range map[string]struct{ valid, faulty string }{
		"in the key":                    {"redirect: true", "redirekt: true"},
		"in the value":                  {"redirect: true", "redirect: ture"},
		"in the syntax":                 {"redirect: true", "\tredirect: true"},
		"that hides the state's folder": {"redirect: true\nstate-dir: {dir}/other", "\tredirect: true\nstate-dir: {dir}/other"},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNetwork(t)
			n.configure(c.valid)
			n.serveOnce()
			n.configure(c.faulty)

			n.reboot()
			n.proxy("guard").Expect(0, "going on despite the settings")
			n.isGuarded(true)

			n.reboot()
			n.proxy("serve").Expect(2)
			n.isGuarded(true)
		})
	}
}

func TestATypoDoesNotBringBackAGuardThatWasEnded(t *testing.T) {
	for name, end := range map[string]func(network){
		"by --lift":             func(n network) { n.proxy("guard", "--lift").Expect(0) },
		"with the redirect":     func(n network) { n.configure("redirect: false"); n.serveOnce() },
		"for a trusted network": func(n network) { n.configure("redirect: true\nrequire-encryption: false"); n.serveOnce() },
	} {
		t.Run(name, func(t *testing.T) {
			n := newNetwork(t)
			n.configure("redirect: true")
			n.serveOnce()
			n.isGuarded(true)
			end(n)
			n.isGuarded(false)
			n.configure("redirekt: true")
			n.proxy("guard").Expect(0)
			n.isGuarded(false)
		})
	}
}
