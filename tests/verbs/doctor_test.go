package verbs_test

import (
	"encoding/json"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/command/doctor"
	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/internal/source"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

func overRDMA(provider fabric.Provider) session.Config {
	return session.Config{Transport: session.RDMA, RDMA: provider}
}

func startDaemon(t *testing.T, flags ...string) (daemon *lab.Process, address string) {
	daemon = lab.Start(t, append([]string{lab.Binary, "serve", "--listen", "127.0.0.1:0", "--socket-dir", lab.TempDir(t, "") + "/run", "--transport", "rdma"}, flags...)...)
	return daemon, daemon.AwaitLog(`listening.* address=(\S+)`)
}

func TestVerbsDoctorProvesTheLink(t *testing.T) {
	labDevice(t)
	lab.Long(t)
	_, address := startDaemon(t, "--insecure")
	p := lab.Start(t, lab.Binary, "doctor", "--json", "--insecure", "--peer", address)
	p.WaitFor(5 * lab.Patience) // it fails for want of libvirt
	var result struct {
		Findings doctor.Findings
		Link     doctor.Link
	}
	lab.Check(t, json.Unmarshal([]byte(p.Output()), &result))
	t.Log(p.Output())
	counts := map[string]int{}
	for _, f := range result.Findings {
		counts[f.Check+" "+f.Result]++
	}
	link := result.Link
	if counts["conformance ok"] != len(source.Trials) || counts["limit ok"]+counts["limit warn"] == 0 || len(link.Rates) != 4 || link.PinHoles == 0 || link.PinResident == 0 || len(link.Devices) == 0 {
		t.Errorf("the findings: %v", counts)
	}
	for _, r := range link.Rates {
		between(t, "a rate", min(r.OneLane, r.AllLanes), 1, 1<<40)
	}
}
