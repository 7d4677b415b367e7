package lab

import (
	"slices"
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// Proxies says how to run the two proxies. The zero value has no certificates.
type Proxies struct {
	// Both are flags for both, and Send and Receive for one.
	Both, Send, Receive []string
	// Listen is the receiver's HOST:PORT.
	Listen string
	// Prefix is a command that runs a proxy.
	Prefix []string
}

// Command returns the command line of send or receive.
func (p Proxies) Command(verb string, flags ...string) []string {
	command := slices.Concat(p.Prefix, []string{Binary, verb, "--json"}, flags, p.Both, map[string][]string{"send": p.Send, "receive": p.Receive}[verb])
	if !slices.Contains(command, "--tls-dir") {
		command = append(command, "--insecure")
	}
	return command
}

// StartReceiver starts receive, and returns it with its address.
func (p Proxies) StartReceiver(t testing.TB, flags ...string) (*Process, string) {
	t.Helper()
	if p.Listen == "" {
		p.Listen = "127.0.0.1:0"
	}
	receiver := Start(t, p.Command("receive", append(flags, "--listen", p.Listen)...)...)
	return receiver, receiver.AwaitLog(`listening.* address=(\S+)\n`)
}

// StartSender starts send.
func (p Proxies) StartSender(t testing.TB, peer string, flags ...string) *Process {
	t.Helper()
	return Start(t, p.Command("send", append(flags, "--peer", peer)...)...)
}

// Start starts both proxies, which drive the QEMUs by QMP.
func (p Proxies) Start(t testing.TB, from, to *VM) (sender, receiver *Process) {
	t.Helper()
	receiver, address := p.StartReceiver(t, "--qmp", to.QMP)
	return p.StartSender(t, address, "--qmp", from.QMP), receiver
}

// Migrate moves a guest to a new QEMU and checks it there.
func (p Proxies) Migrate(t testing.TB, from *VM) (to *VM, sent report.Report) {
	t.Helper()
	to = from.Guest.Await(t)
	sender, receiver := p.Start(t, from, to)
	sent = Completed(t, sender, receiver)
	Arrived(t, from, to)
	return to, sent
}

// Await starts a QEMU that waits for the guest, and will hold it paused.
func (g Guest) Await(t testing.TB) *VM {
	t.Helper()
	return g.Start(t, "-incoming", "defer", "-S")
}

// Completed checks that both proxies succeed and agree, and returns the sender's report.
func Completed(t testing.TB, sender, receiver *Process) report.Report {
	t.Helper()
	sender.Expect(0)
	receiver.Expect(0)
	sent, received := sender.Report(), receiver.Report()
	if sent.Status != report.Completed || received.Status != sent.Status || received.ID != sent.ID || !slices.Equal(sent.Blocks, received.Blocks) ||
		sent.Reconnects == 0 && (received.BytesDirect != sent.BytesDirect || received.Transport != sent.Transport) {
		t.Fatalf("the reports do not agree on success:\n%+v\n%+v", sent, received)
	}
	return sent
}

// Arrived checks that a paused destination has the source's RAM, and lets the guest carry on.
func Arrived(t testing.TB, from, to *VM) {
	t.Helper()
	Eventually(t, "both QEMUs to be paused", func() bool { return from.State() == "postmigrate" && to.State() == "paused" })
	SameRAM(t, from, to)
	from.Kill()
	to.Do("cont", nil)
	to.AwaitRunning()
}

// Placed checks the placement of a block, and that its reason has a text.
func Placed(t testing.TB, r report.Report, block string, placement rdmaproto.Placement, reason string) {
	t.Helper()
	i := slices.IndexFunc(r.Blocks, func(b report.Block) bool { return b.Name == block })
	if i < 0 || r.Blocks[i].Placement != placement || !strings.Contains(r.Blocks[i].Reason, reason) {
		t.Errorf("block %s is not %s because %q: %+v", block, placement, reason, r.Blocks)
	}
}

// MostlyDirect checks that nine tenths of the page bytes went past the destination QEMU.
func MostlyDirect(t testing.TB, r report.Report) {
	t.Helper()
	if r.BytesDirect == 0 || r.BytesDirect < 9*r.BytesRelayed {
		t.Errorf("%d bytes were placed directly, and %d relayed", r.BytesDirect, r.BytesRelayed)
	}
}
