package qemu_test

import (
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

func TestEveryTCPConnectionHasTheTypeOfServiceOfItsSide(t *testing.T) {
	t.Parallel()
	from := prolonged(t, lab.Guest{})
	to := from.Guest.Await(t)
	p := lab.Proxies{Send: []string{"--tos", "104", "--channels", "2"}, Receive: []string{"--tos", "40"}}
	receiver, address := p.StartReceiver(t, "--qmp", to.QMP)
	sender := p.StartSender(t, address, "--qmp", from.QMP)
	from.AwaitPass(3)
	for end, want := range map[string]string{"dst": "tos:0x68", "src": "tos:0x28"} {
		sockets := lab.Run(t, lab.NeedProgram(t, "ss"), "--tcp", "--no-header", "--tos", "state", "established", end, address)
		const fewestLanes = 8 // control, the main channel, two for multifd, and the smallest pool
		if lanes := strings.Count(sockets, "tos:"); lanes < fewestLanes || strings.Count(sockets, want) != lanes {
			t.Errorf("not all of these have %s:\n%s", want, sockets)
		}
	}
	from.Converge()
	lab.Completed(t, sender, receiver)
}
