package libvirt_test

import (
	"os"
	"testing"
	"time"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// The test runs itself again inside a virtual machine that has Soft-RoCE.
func TestVirshMigratesOverVerbs(t *testing.T) {
	if os.Getenv("LAB_HOSTS_IN_VM") == "" {
		lab.Long(t)
		lab.NeedRoot(t)
		lab.NeedProgram(t, "libvirtd")
		self, err := os.Executable()
		lab.Check(t, err)
		vm := lab.Start(t, lab.Script("rdma-vm"), "--kernel", lab.Item(t, "kernel-odp"), "--timeout", "1800", "--",
			"env", "CI=true", "LAB_HOSTS_IN_VM=1", "QRDMA_TEST_BINARY="+lab.Binary, self, "-test.v", "-test.timeout=0", "-test.run=^"+t.Name()+"$")
		code := vm.WaitFor(time.Hour)
		if t.Log(vm.Output()); code != 0 {
			t.Fatalf("the machine exited with %d", code)
		}
		lab.Contains(t, vm.Output(), "--- PASS: "+t.Name())
		return
	}

	a, b := hosts(t, "transport: rdma", trusted)
	examination := a.start(lab.Binary, "doctor", "--peer", b.name)
	if examination.Wait() != 0 {
		t.Fatalf("a check has failed:\n%s", examination.Output())
	}
	lab.Contains(t, examination.Output(), "device rxe0", "rdma, encrypted: false")
	g := a.boot(spec{})
	before := map[*host]holdings{a: a.holdings(), b: b.holdings()}
	for _, way := range [][]string{nil, {"--parallel"}} {
		r := g.migrate(way...)
		received := g.on.ended(g)
		t.Logf("%+v\n%+v", r, received)
		lab.Placed(t, r, "pc.ram", rdmaproto.Pinned, "")
		if lab.MostlyDirect(t, r); r.Transport != "rdma" || r.Encrypted || r.BytesRDMA < noiseSize/2 || r.WorkRequests == 0 || r.Completions == 0 || received.PeakPinnedBytes < noiseSize/2 {
			t.Error("the NIC has not written the guest's RAM")
		}
	}
	for h, held := range before {
		lab.Eventually(t, h.name+" to unpin the guest", func() bool { return h.holdings().Pinned <= held.Pinned })
	}
}
