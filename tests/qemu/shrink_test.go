package qemu_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/command/testguest"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

const textSize = 6 * MiB

// withText boots a small guest that has text behind its noise. Its hot pages change only at their edges.
func withText(t *testing.T, g lab.Guest) *lab.VM {
	vm := small(g).Boot(t)
	lab.FillWithText(t, vm, uint64(testguest.Base+lab.Restless.Hot+lab.Restless.Cold), textSize)
	return vm
}

// severalPasses migrates a guest whose link is reset in a later pass, and checks it.
func severalPasses(t *testing.T, p lab.Proxies, from *lab.VM) report.Report {
	to := from.Guest.Await(t)
	s := newScene(t, p, from, to, laterPass)
	s.at(laterPass, s.wire.Reset)
	from.AwaitPass(5)
	from.Converge()
	r := lab.Completed(t, s.sender, s.receiver)
	lab.Arrived(t, from, to)
	return r
}

func TestPagesThatAreMadeSmallerArriveIntact(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		for _, c := range []struct {
			flags, backend string
			xbzrle, inCI   bool
		}{
			{"--channels 2 --max-bandwidth 30Mbit", lab.Shared, false, true},
			{"--channels 1 --compress fast --verify", lab.Private, false, true},
			{"--channels 3 --compress strong --verify", lab.Shared, false, false},
			{"--channels 2 --compress fast --delta-memory 64k", lab.Private, false, false},
			{"--channels 1 --compress strong", lab.Shared, true, false},
		} {
			run(t, fmt.Sprintf("%s in %s, XBZRLE %v", c.flags, c.backend, c.xbzrle), func(t *testing.T) {
				longUnless(t, c.inCI && g.QEMU == "10.0")
				g := g
				g.Backend = c.backend
				from := withText(t, g)
				from.SetCapabilities(c.xbzrle, "xbzrle")
				from.Set(lab.Args{"xbzrle-cache-size": MiB}) // most pages miss it, so the guest does not converge
				r := severalPasses(t, lab.Proxies{Send: strings.Fields(c.flags)}, from)
				lab.MostlyDirect(t, r)
				if r.BytesSavedByCompression < textSize/2 || r.BytesUnchanged == 0 || r.BytesWire > r.BytesDirect*3/4 {
					t.Errorf("too little was saved: %+v", r)
				}
			})
		}
	})
}

func TestEitherSideCanRefuseSmallerPages(t *testing.T) {
	t.Parallel()
	fast, off, whole := []string{"--compress", "fast"}, []string{"--compress", "off", "--max-bandwidth", "30Mbit"}, []string{"--delta-memory", "0"}
	for name, c := range map[string]struct {
		proxies           lab.Proxies
		compressed, parts bool
	}{
		"receive has compression off": {lab.Proxies{Send: fast, Receive: off}, false, true},
		"send has compression off":    {lab.Proxies{Send: off, Receive: fast}, false, true},
		"receive wants whole pages":   {lab.Proxies{Send: fast, Receive: whole}, true, false},
		"send wants whole pages":      {lab.Proxies{Send: whole, Receive: fast}, true, false},
	} {
		run(t, name, func(t *testing.T) {
			longUnless(t, name == "send wants whole pages")
			r := severalPasses(t, c.proxies, withText(t, lab.Guest{}))
			if r.BytesSavedByCompression > 0 != c.compressed || r.BytesUnchanged > 0 != c.parts {
				t.Errorf("compression has saved %d bytes, and %d were left out", r.BytesSavedByCompression, r.BytesUnchanged)
			}
		})
	}
}

func TestARelayedStreamIsCompressedToo(t *testing.T) {
	t.Parallel()
	_, r := lab.Proxies{Send: []string{"--compress", "fast"}}.Migrate(t, withText(t, lab.Guest{Backend: lab.PrivateFile}))
	if nothingPlaced(t, r); r.BytesSavedByCompression < textSize/2 {
		t.Errorf("too little was saved: %+v", r)
	}
}

// A busy machine can only make these migrations slower, so the test does not depend on its speed.
func TestNoMoreCrossesThanACapAllows(t *testing.T) {
	t.Parallel()
	const limit = 2 * MiB
	capped := []string{"--max-bandwidth", "2MiB"}
	for name, p := range map[string]lab.Proxies{"send's": {Send: capped}, "receive's": {Receive: capped}, "QEMU's": {}} {
		run(t, name, func(t *testing.T) {
			from := small(lab.Guest{}).Boot(t)
			from.Do("stop", nil)
			from.Set(lab.Args{"downtime-limit": 1})
			if name == "QEMU's" {
				from.Set(lab.Args{"max-bandwidth": limit})
			}
			to := from.Guest.Await(t)
			sender, receiver := p.Start(t, from, to)
			r := lab.Completed(t, sender, receiver)
			lab.SameRAM(t, from, to)
			// QEMU lifts its cap at switchover, when it holds a packet for each channel.
			if allowed := uint64(r.TotalMS)*limit/1000 + 3*MiB/2; r.BytesWire > allowed || r.BytesWire < 4*MiB {
				t.Errorf("%d bytes have crossed in %d ms", r.BytesWire, r.TotalMS)
			}
			if lifted := strings.Contains(sender.Log(), "lifted QEMU's default max-bandwidth"); lifted == (name == "QEMU's") {
				t.Errorf("the log should say just when QEMU's default is lifted:\n%s", sender.Log())
			}
		})
	}
}
