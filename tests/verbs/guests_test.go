package verbs_test

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/command/testguest"
	"github.com/qrdma/qrdma-proxy/internal/fabric/rdma"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/fabrictest"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// A guest has noise in the dataSize bytes at dataStart.
const (
	guestSize = 20 * MiB
	dataStart = 4 * MiB
	dataSize  = 8 * MiB
)

const prealloc = "memory-backend-memfd,share=on,prealloc=on"

// paused starts a guest that has never run, which is cheap under nested emulation.
func paused(t *testing.T, g lab.Guest) *lab.VM {
	g.Size, g.Machine = guestSize, "pc"
	vm := g.Start(t, "-S")
	lab.Fill(t, vm, dataStart, dataSize)
	return vm
}

func running(t *testing.T, g lab.Guest) *lab.VM {
	g.Size, g.Load = guestSize+lab.OddSize, testguest.Load{Hot: 64 << 10, Rate: 2 * MiB}
	vm := g.Boot(t)
	lab.Fill(t, vm, dataStart, dataSize)
	vm.Set(lab.Args{"downtime-limit": 10_000})
	return vm
}

// proxies returns proxies that insist on RDMA, with more flags for both.
func (d device) proxies(flags ...string) lab.Proxies {
	return lab.Proxies{Listen: netip.AddrPortFrom(d.addr, 0).String(), Both: append([]string{"--transport", "rdma"}, flags...)}
}

// plainProxies send each page as it is, so that a test can count the bytes that are written.
func (d device) plainProxies(flags ...string) lab.Proxies {
	return d.proxies(append(flags, "--compress", "off", "--delta-memory", "0")...)
}

// byRDMA checks that nine tenths of the pages were placed directly, and a good part
// by WRITE. The rest is staged: a chunk does not look dense while a channel lags.
func byRDMA(t *testing.T, r report.Report) {
	t.Helper()
	lab.MostlyDirect(t, r)
	if r.Transport != "rdma" || r.BytesRDMA < r.BytesDirect/4 {
		t.Errorf("%d bytes were written by RDMA: %+v", r.BytesRDMA, r)
	}
}

// TestVerbsHardware is the check for a new device. It changes no set-up.
func TestVerbsHardware(t *testing.T) {
	d := anyDevice(t)
	t.Run("conformance", func(t *testing.T) {
		noLeaks(t)
		fabrictest.TestProvider(t, &rdma.Provider{Addresses: []netip.Addr{d.addr}}, d.addr)
		if isSoftRoCE() && d.counter(t, "rcvd_rnr_err") > 0 {
			t.Error("a SEND found no receive posted, which iWARP does not forgive")
		}
	})
	t.Run("a running guest migrates with every batch verified", func(t *testing.T) {
		p := d.plainProxies("--verify", "--rdma-address", d.addr.String(), "--registration", "chunk")
		p.Send = []string{"--channels", "2"}
		_, r := p.Migrate(t, running(t, lab.Guest{}))
		byRDMA(t, r)
		between(t, "bytes written", r.BytesRDMA, dataSize, 1<<40)
		lab.Placed(t, r, "ram", rdmaproto.Pinned, "")
	})
}

// listen has a waiting QEMU listen, and returns the URI.
func listen(t *testing.T, vm *lab.VM, network string) string {
	if network != "tcp" {
		vm.Do("migrate-incoming", lab.Args{"uri": "unix:" + vm.Path("in")})
		return "unix:" + vm.Path("in")
	}
	vm.Do("migrate-incoming", lab.Args{"uri": "tcp:127.0.0.1:0"})
	var info struct {
		Addresses []struct{ Host, Port string } `json:"socket-address"`
	}
	lab.Check(t, vm.Try("query-migrate", nil, &info))
	return "tcp:" + net.JoinHostPort(info.Addresses[0].Host, info.Addresses[0].Port)
}

func TestVerbsRealGuests(t *testing.T) {
	d := labDevice(t)
	quick := []string{"7.2 tcp multifd"}
	for _, release := range []string{"7.2", "10.0"} {
		for _, way := range []string{"unix", "unix multifd", "tcp", "tcp multifd", "exec"} {
			name := release + " " + way
			t.Run(name, func(t *testing.T) {
				if !slices.Contains(quick, name) {
					lab.Long(t)
				}
				from := running(t, lab.Guest{QEMU: release, Machine: "pc", Backend: prealloc})
				to, p, received := from.Guest.Await(t), d.proxies(), d.meter(t)
				capabilities := strings.Fields(way)
				network := capabilities[0]
				from.Enable(capabilities[1:]...)
				to.Enable(capabilities[1:]...)
				receiver, address := p.StartReceiver(t, "--to", listen(t, to, network))
				if network == "exec" {
					from.Do("migrate", lab.Args{"uri": "exec:" + strings.Join(p.Command("send", "--from", "stdio", "--peer", address), " ")})
				} else {
					sender := p.StartSender(t, address, "--from", map[string]string{"unix": "unix:" + from.Path("out"), "tcp": "tcp:127.0.0.1:0"}[network])
					from.Do("migrate", lab.Args{"uri": sender.AwaitLog(`listening.* uri=(\S+)\n`)})
					lab.Completed(t, sender, receiver)
				}
				receiver.Expect(0)
				r := receiver.Report()
				lab.Arrived(t, from, to)
				byRDMA(t, r)
				between(t, "bytes written", r.BytesRDMA, dataSize*3/4, 1<<40)
				lab.Placed(t, r, "ram", rdmaproto.Pinned, "")
				if received() < r.BytesDirect {
					t.Errorf("the device has received only %d bytes of %d", received(), r.BytesDirect)
				}
				t.Log(summary(r))
			})
		}
	}
}

func summary(r report.Report) string {
	return fmt.Sprintf("%d KiB direct, %d by RDMA, %d relayed, %d pinned; %d ms, %d ms waiting for registration; %d reconnects",
		r.BytesDirect>>10, r.BytesRDMA>>10, r.BytesRelayed>>10, r.PeakPinnedBytes>>10, r.TotalMS, r.RegistrationWaitMS, r.Reconnects)
}

func TestVerbsTextIsCompressedAndNoiseIsStillWritten(t *testing.T) {
	const textSize = 4 * MiB
	p, from := labDevice(t).proxies("--verify", "--compress", "fast", "--registration", "whole"), running(t, lab.Guest{})
	lab.FillWithText(t, from, dataStart+dataSize, textSize)
	// Until the proxy knows that the guest is stopped, it may send pages whole, to probe the link. So the hot
	// pages come again only in the last pass, and on the channel that tells of the stop.
	p.Send = []string{"--channels", "1"}
	from.Set(lab.Args{"downtime-limit": 1, "max-bandwidth": MiB})
	to := from.Guest.Await(t)
	sender, receiver := p.Start(t, from, to)
	lab.Eventually(t, "the noise to be sent", func() bool { return from.Migration().RAM.Transferred > dataSize })
	from.Set(lab.Args{"downtime-limit": 1_000_000, "max-bandwidth": 1024 * MiB})
	r := lab.Completed(t, sender, receiver)
	lab.Arrived(t, from, to)
	between(t, "bytes written", r.BytesRDMA, dataSize/2, r.BytesDirect-textSize/2)
	between(t, "bytes saved", r.BytesSavedByCompression, textSize/2, r.BytesDirect)
	between(t, "bytes left out", r.BytesUnchanged, 1, r.BytesDirect)
	t.Log(summary(r))
}
