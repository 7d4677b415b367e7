package security

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/daemon"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// shipped returns the first group of a pattern in one of the files in configs.
func shipped(t *testing.T, file, pattern string) string {
	text, err := os.ReadFile(filepath.Join(lab.Root(), "configs", file))
	lab.Check(t, err)
	return regexp.MustCompile(pattern).FindStringSubmatch(string(text))[1]
}

func unitCapabilities(t *testing.T) []string {
	return strings.Fields(shipped(t, "qrdma-proxy.service", `(?m)^CapabilityBoundingSet=(.*)`))
}

// hosts are two with a libvirtd each, whose QEMUs do not run as root.
type hosts struct{ dir string }

const domainUUID = "00000000-0000-4000-8000-000000000001"

func startHosts(t *testing.T) hosts {
	lab.NeedRoot(t)
	for _, program := range []string{"libvirtd", "virsh", "qemu-system-x86_64", "ip", "setpriv", "socat"} {
		lab.NeedProgram(t, program)
	}
	h := hosts{lab.TempDir(t, "")}
	t.Cleanup(func() { lab.Run(t, h.script("down")...) })
	lab.Run(t, h.script("up")...)

	lab.Run(t, lab.Binary, "certs", "--out", h.dir, "hosta", "hostb")
	lab.Check(t, os.WriteFile(h.dir+"/vm1.xml", fmt.Appendf(nil, `<domain type='qemu'><name>vm1</name><uuid>%s</uuid>
		<memory unit='MiB'>32</memory>%s<os><type arch='x86_64' machine='pc'>hvm</type></os>
		<devices><controller type='usb' model='none'/><memballoon model='none'/></devices></domain>`,
		domainUUID, shipped(t, "domain.xml", `(?s)(<memoryBacking>.*</memoryBacking>)`)), 0o644))
	lab.Run(t, h.on("a", "virsh", "create", h.dir+"/vm1.xml")...)
	if uid := lab.Run(t, h.on("a", "sh", "-c", "stat -c %u /proc/$(cat /run/libvirt/qemu/vm1.pid)/task")...); uid == "0\n" {
		t.Fatal("QEMU runs as root, which would make the capabilities needless")
	}
	return h
}

func (h hosts) script(arguments ...string) []string {
	return append([]string{"env", "LAB_HOSTS_DIR=" + h.dir + "/hosts", lab.Script("hosts")}, arguments...)
}

func (h hosts) on(host string, command ...string) []string {
	return h.script(append([]string{"exec", host}, command...)...)
}

// limitedTo returns a command of the proxy that has only these capabilities, and the shipped settings.
func limitedTo(capabilities []string, arguments ...string) []string {
	set := strings.ToLower(strings.ReplaceAll(strings.Join(append([]string{"-all"}, capabilities...), ","), "CAP_", "+"))
	command := []string{"setpriv", "--no-new-privs", "--inh-caps=-all", "--bounding-set=" + set, lab.Binary}
	return slices.Concat(command, arguments, []string{"--config", filepath.Join(lab.Root(), "configs/qrdma.yaml")})
}

// serve starts a daemon that has only these capabilities, and waits until it listens or exits.
func (h hosts) serve(t *testing.T, host string, capabilities []string, flags ...string) *lab.Process {
	command := limitedTo(capabilities, "serve", "--peers", "hosta,hostb", "--tls-dir", h.dir+"/host"+host)
	p := lab.Start(t, h.on(host, append(command, flags...)...)...)
	lab.Eventually(t, "the daemon", func() bool { return strings.Contains(p.Log(), "listening") || p.Exited() })
	t.Cleanup(func() { // the daemon is p's child, and has ended once its lock is free
		p.Kill()
		lab.Run(t, h.on(host, "flock", "/run/qrdma", "true")...)
	})
	return p
}

func (h hosts) migrate(t *testing.T, from, to string, flags ...string) *lab.Process {
	return lab.Start(t, h.on(from, append([]string{"virsh", "migrate", "--live", "vm1", "qemu+tcp://host" + to + "/system",
		"--migrateuri", "unix:///run/qrdma/host" + to + "/sock"}, flags...)...)...)
}

func (h hosts) lastMigration(t *testing.T, host string) (last report.Report) {
	lab.Eventually(t, "the daemon's report", func() bool {
		var status daemon.Status
		lab.Check(t, json.Unmarshal([]byte(lab.Run(t, h.on(host, lab.Binary, "status", "--json", "--config", "/dev/null")...)), &status))
		last = status.Migrations[0]
		return last.Status != report.Running
	})
	return last
}

func TestTheDaemonWithTheUnitsCapabilities(t *testing.T) {
	t.Parallel()
	h := startHosts(t)
	h.serve(t, "a", unitCapabilities(t))
	h.serve(t, "b", unitCapabilities(t))

	t.Run("places the pages of another user's QEMU", func(t *testing.T) {
		h.migrate(t, "a", "b", "--parallel").Expect(0)
		lab.Placed(t, h.lastMigration(t, "b"), "pc.ram", rdmaproto.Staged, "")
	})
	t.Run("keeps a peer with a good certificate from a guest that is not waiting", func(t *testing.T) {
		// The daemon's port is on hostb's loopback, which a socket file leads to.
		door := h.dir + "/door"
		lab.Start(t, h.on("b", "socat", "-d", "-d", "UNIX-LISTEN:"+door+",fork", "TCP:127.0.0.1:49300")...).AwaitLog("listening")
		refusal := func(uuid string) string {
			conn, err := net.Dial("unix", door)
			lab.Check(t, err)
			defer conn.Close()
			lab.Check(t, conn.SetDeadline(time.Now().Add(lab.Patience)))
			welcome, err := greetOn(conn, showing(t, h.dir+"/hosta"), rdmaproto.Hello{GuestUUID: uuid})
			lab.Check(t, err)
			return welcome.Refusal
		}
		for _, uuid := range []string{"", "vm1", "../qemu/vm1", strings.Replace(domainUUID, "8", "9", 1)} {
			lab.Contains(t, refusal(uuid), "no such domain")
		}
		lab.Contains(t, refusal(domainUUID), `domain "vm1" on hostb is not waiting for a migration`)
		lab.Contains(t, lab.Run(t, h.on("b", "virsh", "domstate", "vm1")...), "running")
		lab.Run(t, h.on("b", "virsh", "suspend", "vm1")...)
		lab.Contains(t, refusal(domainUUID), "is not waiting for a migration")
	})
}

func TestTheUnitHasNoCapabilityToSpare(t *testing.T) {
	lab.Long(t)
	h, all := startHosts(t), unitCapabilities(t)
	h.serve(t, "a", all)
	for i, capability := range all {
		if capability == "CAP_NET_RAW" { // it only saves time, as the next test shows
			continue
		}
		t.Run("without "+capability, func(t *testing.T) {
			p := h.serve(t, "b", slices.Delete(slices.Clone(all), i, i+1))
			if !p.Exited() && h.migrate(t, "a", "b").Wait() == 0 {
				t.Fatalf("the migration works: %+v", h.lastMigration(t, "b"))
			}
			p.AwaitLog("operation not permitted|permission denied")
		})
	}
	h.serve(t, "b", all)
	h.migrate(t, "a", "b").Expect(0)
}

// QEMU makes the connections of a parallel migration itself, so a SYN of root's to its port is one
// that the daemon has sent again. Without such a SYN, a connection waits a second for TCP's own.
func TestOnlyWithCapNetRawDoesAHeldConnectionGoOnAtOnce(t *testing.T) {
	lab.Long(t)
	lab.NeedProgram(t, "nft")
	all := unitCapabilities(t)
	for name, capabilities := range map[string][]string{
		"with":    all,
		"without": slices.DeleteFunc(slices.Clone(all), func(c string) bool { return c == "CAP_NET_RAW" }),
	} {
		t.Run(name, func(t *testing.T) {
			h := startHosts(t)
			h.serve(t, "b", all, "--redirect")
			h.serve(t, "a", capabilities, "--redirect")
			lab.Run(t, h.on("a", "nft", `add table inet test; add chain inet test out { type filter hook output priority -500; };
				add rule inet test out tcp dport 49152 tcp flags syn meta skuid 0 counter`)...)
			lab.Run(t, h.on("a", "virsh", "migrate", "--live", "--parallel", "vm1", "qemu+tcp://hostb/system")...)
			lab.Placed(t, h.lastMigration(t, "b"), "pc.ram", rdmaproto.Staged, "")
			counter := lab.Run(t, h.on("a", "nft", "list", "table", "inet", "test")...)
			if resent := !strings.Contains(counter, "counter packets 0 "); resent != (name == "with") {
				t.Errorf("the SYNs that the daemon has sent again:\n%s", counter)
			}
		})
	}
}

func TestTheGuardUnitHasTheOneCapabilityThatItNeeds(t *testing.T) {
	t.Parallel()
	lab.NeedRoot(t)
	lab.NeedProgram(t, "nft")
	guard := func(capabilities ...string) *lab.Process {
		return lab.Start(t, slices.Concat([]string{"unshare", "--net", "sh", "-ec", `"$@"; nft list chain inet qrdma refuse`, "sh", "env", "QRDMA_REDIRECT=true"},
			limitedTo(capabilities, "guard", "--state-dir", t.TempDir()))...)
	}
	guard(shipped(t, "qrdma-guard.service", `(?m)^CapabilityBoundingSet=(\w+)$`)).Expect(0)
	without := guard()
	without.Expect(1)
	lab.Contains(t, without.Log(), "CAP_NET_ADMIN")
}
