package qemu_test

import (
	"os"
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// longTMPDIR returns an assignment of a folder in which no socket's path would fit.
func longTMPDIR(t *testing.T) string {
	dir := lab.TempDir(t, "") + "/" + strings.Repeat("x", 100)
	lab.Check(t, os.Mkdir(dir, 0o700))
	return "TMPDIR=" + dir
}

func TestALongTMPDIRCostsNoChannel(t *testing.T) {
	t.Parallel()
	proxies, g := channels(2), small(lab.Guest{})
	proxies.Prefix = []string{"env", longTMPDIR(t)}
	from, to := g.Boot(t), g.Await(t)
	sender, receiver := proxies.Start(t, from, to)
	lab.Completed(t, sender, receiver)
	lab.Arrived(t, from, to)
	if log := sender.Log() + receiver.Log(); strings.Contains(log, "one channel") {
		t.Errorf("a QEMU has not reached the socket:\n%s", log)
	}
}
