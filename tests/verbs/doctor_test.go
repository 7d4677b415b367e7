package verbs_test

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/command/doctor"
	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/internal/source"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

func overRDMA(provider fabric.Provider) session.Config {
	return session.Config{Transport: session.RDMA, RDMA: provider}
}

func startDaemon(t *testing.T, flags ...string) (daemon *lab.Process, address string) {
	daemon = lab.Start(t, append([]string{lab.Binary, "serve", "--listen", "127.0.0.1:0", "--socket-dir", lab.TempDir(t, "") + "/run", "--transport", "rdma"}, flags...)...)
	return daemon, daemon.AwaitLog(`listening.* address=(\S+)`)
}

// examine runs doctor against a new daemon, and counts the findings by their check and result.
func examine(t *testing.T, daemonFlags, doctorFlags []string) (counts map[string]int, link doctor.Link, output string) {
	both := []string{"--tls-dir", certificates(t, "127.0.0.1")}
	_, address := startDaemon(t, slices.Concat(both, daemonFlags)...)
	p := lab.Start(t, slices.Concat([]string{lab.Binary, "doctor", "--json", "--peer", address}, both, doctorFlags)...)
	p.WaitFor(5 * lab.Patience) // it fails for want of libvirt
	var result struct {
		Findings doctor.Findings
		Link     doctor.Link
	}
	lab.Check(t, json.Unmarshal([]byte(p.Output()), &result))
	counts = map[string]int{}
	for _, f := range result.Findings {
		t.Log(f)
		counts[f.Check+" "+f.Result]++
	}
	if counts["limit ok"]+counts["limit warn"] == 0 || counts["conformance fail"] > 0 || len(result.Link.Devices) == 0 {
		t.Errorf("the findings: %v", counts)
	}
	for _, r := range result.Link.Rates {
		between(t, "a rate", min(r.OneLane, r.AllLanes), 1, 1<<40)
	}
	return counts, result.Link, p.Output()
}

func TestVerbsDoctorProvesTheLink(t *testing.T) {
	labDevice(t)
	lab.Long(t)
	t.Run("on a trusted network", func(t *testing.T) {
		counts, link, output := examine(t, trusted, trusted)
		lab.Contains(t, output, "rdma, encrypted: false")
		if counts["conformance ok"] != len(source.Trials) || link.Encrypted || len(link.Rates) != 4 || link.PinHoles == 0 || link.PinResident == 0 {
			t.Errorf("the findings: %v; the link: %+v", counts, link)
		}
	})
	t.Run("where only the peer requires encryption", func(t *testing.T) {
		counts, link, output := examine(t, nil, trusted)
		lab.Contains(t, output, "rdma, encrypted: true")
		if counts["conformance ok"] == 0 || !link.Encrypted || len(link.Rates) != 2 {
			t.Errorf("the findings: %v; the link: %+v", counts, link)
		}
		for _, useless := range []string{"WRITEs,", "pinning", "pin_rate", "max-pinned", "give large guests shared memory"} {
			if strings.Contains(output, useless) {
				t.Errorf("it speaks of %q, although no guest memory is registered", useless)
			}
		}
	})
}

func TestVerbsEitherHostCanRequireEncryption(t *testing.T) {
	labDevice(t)
	dir := certificates(t, "127.0.0.1")
	for _, required := range []struct{ source, destination bool }{{true, true}, {true, false}, {false, true}, {false, false}} {
		settings := config.Config{TLSDir: dir, Transport: session.RDMA, RequireEncryption: required.destination}
		far, err := settings.Server()
		lab.Check(t, err)
		address := serve(t, far).address
		near := config.Config{TLSDir: dir, Transport: session.RDMA, RequireEncryption: required.source}
		client, err := near.Client()
		lab.Check(t, err)
		link, err := check(t, client(address), address)
		lab.Check(t, err)
		encrypted := required.source || required.destination
		if link.Encrypted != encrypted || (link.Block.Placement == rdmaproto.Staged) != encrypted {
			t.Errorf("where it is required by %+v, the link is %+v", required, link)
		}
	}
}
