package platforms_test

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

const secure, insecure = true, false

func TestProxmoxMigratesThroughTheDaemonsInBothModes(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	v := c.boot(diskData())
	for i, mode := range []bool{secure, insecure} {
		inClear, bySSH := v.peer.count("60000-60049"), v.peer.count("22")
		viaMigrationNetwork := v.peer.count("60050 ip daddr " + v.peer.migrationIP)
		if !v.migrate(mode) {
			t.Fatal("the VM has stayed")
		}
		for _, h := range []*host{c.a, c.b} {
			if r := h.carried(i+1, v.id); r.BytesDisk < diskSize {
				t.Errorf("%s has not carried the disk: %+v", h.name, r)
			}
		}
		if inClear() > 0 || bySSH() > 8*handshakes || viaMigrationNetwork() < lab.Restless.Cold {
			t.Errorf("%d bytes have crossed in the clear, %d by ssh, and %d between the daemons", inClear(), bySSH(), viaMigrationNetwork())
		}
	}
	for _, h := range []*host{c.a, c.b} {
		lab.Eventually(t, "the daemon to clear its sockets away", func() bool {
			left, _ := filepath.Glob(h.path("/run/qemu-server/*.migrate*"))
			return len(left) == 0
		})
		if rows := h.status().Migrations; len(rows) != 2 || strings.Contains(h.daemon.Log(), "may have said completed") {
			t.Errorf("%s has the rows %+v, or its QEMU has not waited", h.name, rows)
		}
	}
	lab.Contains(t, c.a.run(lab.Binary, "doctor", "--peer", c.b.name), "proxmox, whose migrations use the ports 60000-60049", "migrations reach the daemon")
}

// intercepted waits until the source's daemon has taken the place of ssh's socket, or has given that back.
func (v *vm) intercepted(is bool) {
	lab.Eventually(v.t, "the sockets to be exchanged", func() bool {
		_, err := os.Lstat(v.node.path(v.sockets()[0] + ".ssh"))
		return (err == nil) == is
	})
}

func TestASecureMigrationThatTheDaemonsCannotCarryGoesBySSH(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		before, meanwhile func(*vm)
		// cause is that of the source's row, and "" if its daemon is gone.
		cause string
	}{
		"the destination has no daemon":           {before: func(v *vm) { v.peer.daemon.Kill() }, cause: "connection refused"},
		"the destination's daemon dies meanwhile": {meanwhile: func(v *vm) { v.peer.daemon.Kill() }, cause: "connection refused"},
		"the source has no daemon":                {before: func(v *vm) { v.node.daemon.Kill() }},
		"the source's daemon stops meanwhile": {meanwhile: func(v *vm) {
			v.node.daemon.Signal(syscall.SIGTERM)
			v.node.daemon.Expect(0)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			v := newCluster(t).boot(diskData())
			inClear := v.b.count("60000-60049")
			if c.before != nil {
				c.before(v)
			}
			if v.prepare(secure); c.meanwhile != nil {
				v.intercepted(true)
				c.meanwhile(v)
			}
			if v.begin(); !v.end() || inClear() > 0 {
				t.Fatal("the VM has stayed, or has crossed in the clear")
			}
			witness := v.a
			if c.cause == "" {
				witness = v.b
			}
			if r := witness.row(1, report.Bypassed, "it goes by ssh", c.cause); !r.Encrypted || r.Guest != v.id {
				t.Errorf("the row is %+v", r)
			}
		})
	}
}

func TestADaemonThatWasKilledTakesTheTunnelUpAgain(t *testing.T) {
	t.Parallel()
	v := newCluster(t).boot(nil)
	v.prepare(secure)
	v.intercepted(true)
	v.a.daemon.Kill()
	v.a.serve()
	lab.Eventually(t, "the socket to be the new daemon's", func() bool { return strings.Contains(v.a.run("ss", "-xlp"), ".migrate.ssh") })
	if v.begin(); !v.end() {
		t.Fatal("the VM has stayed")
	}
	v.a.carried(1, v.id)
}

func TestAnInsecureMigrationNeverCrossesInTheClear(t *testing.T) {
	t.Parallel()
	v := newCluster(t).boot(nil)
	inClear := v.b.count("60000-60049")
	v.b.run(lab.Binary, "cordon")
	for i, mode := range []bool{secure, insecure} {
		if v.migrate(mode) {
			t.Fatal("a cordoned node has taken the VM")
		}
		v.a.row(i+1, report.Refused, "hostb is cordoned")
	}
	v.b.daemon.Kill()
	if v.migrate(insecure) || inClear() > handshakes {
		t.Fatalf("the VM has moved, or %d bytes have crossed in the clear", inClear())
	}
	v.a.row(3, report.Refused, "connection refused")
}

// Proxmox stops the source once QEMU says "completed". Alone, QEMU says so although the destination refuses the guest.
func TestProxmoxKeepsAGuestThatTheDestinationRefuses(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	for i, mode := range []bool{secure, insecure} {
		v := c.boot(nil)
		v.from.Do("device_add", lab.Args{"driver": "virtio-rng"})
		if v.migrate(mode) {
			t.Fatal("the VM has moved")
		}
		c.a.row(i+1, report.Failed, "the destination QEMU")
	}
}

func TestThePeersFollowTheCluster(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	c.b.knowsMembers(c.b)
	c.b.daemon.AwaitLog("msg=reloaded peers=1")
	c.a.start(lab.Binary, "doctor", "--peer", c.b.name).Expect(1)
	c.b.knowsMembers(c.a, c.b)
	c.b.daemon.AwaitLog("msg=reloaded peers=2")
	if v := c.boot(nil); !v.migrate(insecure) {
		t.Error("the VM has stayed")
	}
}
