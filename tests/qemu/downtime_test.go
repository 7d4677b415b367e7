package qemu_test

import (
	"syscall"
	"testing"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

func downtimeLimit(t *testing.T, vm *lab.VM) int {
	var parameters struct {
		MS int `json:"downtime-limit"`
	}
	lab.Check(t, vm.Try("query-migrate-parameters", nil, &parameters))
	return parameters.MS
}

func TestSendRaisesTheDowntimeLimitAndPutsItBack(t *testing.T) {
	t.Parallel()
	g := lab.Guest{Load: lab.Restless}
	from := g.Boot(t)
	from.Prolong()
	sender, receiver := lab.Proxies{Send: []string{"--max-downtime", "2"}}.Start(t, from, g.Await(t))
	sender.AwaitLog("(?s)downtime limit is raised.*downtime_limit_ms=2 .*is not converging")
	sender.Signal(syscall.SIGINT)
	sender.Expect(1)
	receiver.Expect(1)
	if from.AwaitRunning(); downtimeLimit(t, from) != 1 {
		t.Errorf("the limit is left at %d ms", downtimeLimit(t, from))
	}

	to := g.Await(t)
	sender, receiver = lab.Proxies{Send: []string{"--max-downtime", "10m"}}.Start(t, from, to)
	if r := lab.Completed(t, sender, receiver); !r.DowntimeRaised || downtimeLimit(t, from) > 60_000 {
		t.Errorf("the limit was %d ms, and the report is %+v", downtimeLimit(t, from), r)
	}
	lab.Arrived(t, from, to)
}
