package qemu_test

import (
	"syscall"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

func nothingPlaced(t *testing.T, r report.Report) {
	t.Helper()
	if r.BytesDirect != 0 || r.BytesRelayed == 0 {
		t.Errorf("%d bytes were placed directly, and %d relayed", r.BytesDirect, r.BytesRelayed)
	}
}

func TestAPrivateMappingOfAFileIsRelayed(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		g.Backend = lab.PrivateFile
		vm := newest(g).Boot(t)
		for _, n := range []int{1, 3} {
			next, r := channels(n).Migrate(t, vm)
			if lab.Placed(t, r, "ram", rdmaproto.Relay, isPrivateFile); r.BytesDirect != 0 || r.BytesRelayed < 16*MiB {
				t.Errorf("report: %+v", r)
			}
			vm = next
		}
	})
}

func TestXBZRLEDeltasArePlacedDirectly(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		for _, backend := range []string{lab.Shared, lab.Private} {
			run(t, "in "+backend, func(t *testing.T) {
				longUnless(t, backend == lab.Shared || g.QEMU == "10.0")
				g := withBackend(g, backend)
				from, to := prolonged(t, g), g.Await(t)
				from.Enable("xbzrle")
				sender, receiver := lab.Proxies{}.Start(t, from, to)
				lab.Eventually(t, "deltas", func() bool {
					info := from.Migration()
					return info.XBZRLE.Pages > 100 || info.Status == "completed"
				})
				from.Converge()
				lab.MostlyDirect(t, lab.Completed(t, sender, receiver))
				if from.Migration().XBZRLE.Pages == 0 {
					t.Error("QEMU sent no delta")
				}
				lab.Arrived(t, from, to)
			})
		}
	})
}

func TestMultifdCompressionIsRelayed(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		compress := func(vm *lab.VM) {
			vm.Enable("multifd")
			vm.Set(lab.Args{"multifd-compression": "zstd"})
		}
		run(t, "when QMP tells of it", func(t *testing.T) {
			from := newest(g).Boot(t)
			compress(from)
			_, r := lab.Proxies{}.Migrate(t, from)
			lab.Placed(t, r, "ram", rdmaproto.Relay, "compression")
			nothingPlaced(t, r)
		})
		run(t, "when only the stream tells of it", func(t *testing.T) {
			from, to := newest(g).Boot(t), newest(g).Await(t)
			compress(from)
			compress(to)
			receiver, address := lab.Proxies{}.StartReceiver(t, "--to", listen(t, to, "unix"))
			sender, uri := sendFrom(t, lab.Proxies{}, address, "unix")
			from.Do("migrate", lab.Args{"uri": uri})
			r := lab.Completed(t, sender, receiver)
			lab.Placed(t, r, "ram", rdmaproto.Relay, "compression")
			nothingPlaced(t, r)
			lab.Contains(t, sender.Log(), "placement=staged", "relayed from here on")
			lab.Arrived(t, from, to)
		})
	})
}

func TestCompressedPagesSwitchTheMainChannelToRelaying(t *testing.T) {
	t.Parallel()
	from, to := lab.Guest{QEMU: "7.2"}.Boot(t), lab.Guest{QEMU: "7.2"}.Await(t)
	from.Enable("compress")
	to.Enable("compress")
	receiver, address := lab.Proxies{}.StartReceiver(t, "--to", listen(t, to, "unix"))
	sender, uri := sendFrom(t, lab.Proxies{}, address, "unix")
	from.Do("migrate", lab.Args{"uri": uri})
	r := lab.Completed(t, sender, receiver)
	lab.Placed(t, r, "ram", rdmaproto.Relay, "compressed")
	nothingPlaced(t, r)
	lab.Contains(t, sender.Log(), "placement=staged", "relayed from here on")
	lab.Arrived(t, from, to)
}

// certificates returns a folder that serves both ends on loopback.
func certificates(t *testing.T) string {
	pki := lab.TempDir(t, "")
	lab.Run(t, lab.Binary, "certs", "--out", pki, "127.0.0.1")
	return pki + "/127.0.0.1"
}

func useQEMUsTLS(t *testing.T, from, to *lab.VM) {
	dir := certificates(t)
	for vm, endpoint := range map[*lab.VM]string{from: "client", to: "server"} {
		vm.Do("object-add", lab.Args{"qom-type": "tls-creds-x509", "id": "tls", "dir": dir, "endpoint": endpoint})
		vm.Set(lab.Args{"tls-creds": "tls"})
	}
}

func TestQEMUsOwnTLSIsRelayed(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		for _, n := range []int{1, 2} {
			from, to := small(g).Boot(t), small(g).Await(t)
			useQEMUsTLS(t, from, to)
			sender, receiver := channels(n).Start(t, from, to)
			if r := lab.Completed(t, sender, receiver); r.BytesDirect != 0 {
				t.Errorf("report: %+v", r)
			}
			lab.Contains(t, sender.Log(), "QEMU's own TLS")
			lab.Arrived(t, from, to)
		}
	})
}

// inPostcopy returns a migration whose destination runs the guest, with most pages yet to come.
func inPostcopy(t *testing.T, p lab.Proxies, g lab.Guest, capabilities ...string) *scene {
	lab.NeedRoot(t) // for userfaultfd
	g.Size, g.Load = 32*MiB+lab.OddSize, lab.Busy
	from := g.Boot(t)
	from.Enable(append(capabilities, "postcopy-ram")...)
	from.Set(lab.Args{"max-bandwidth": MiB, "max-postcopy-bandwidth": MiB})
	s := newScene(t, p, from, g.Start(t, "-incoming", "defer"))
	from.AwaitMigration("active")
	from.Do("migrate-start-postcopy", nil)
	lab.Eventually(t, "the destination to run", s.destinationHasRun)
	return s
}

func TestPostcopyOutlastsAReset(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		for name, capabilities := range map[string][]string{"plain": nil, "with a preempt channel": {"postcopy-preempt"}} {
			run(t, name, func(t *testing.T) {
				s := inPostcopy(t, lab.Proxies{}, newest(g), capabilities...)
				s.wire.Reset()
				s.from.Set(lab.Args{"max-postcopy-bandwidth": 0})
				s.resumed(1)
				lab.Placed(t, s.sender.Report(), "ram", rdmaproto.Staged, "TCP")
				s.runsAtTheDestination()
			})
		}
	})
}

func TestPostcopyIsNeverCancelled(t *testing.T) {
	t.Parallel()
	run(t, "Ctrl-C is ignored", func(t *testing.T) {
		s := inPostcopy(t, lab.Proxies{}, lab.Guest{})
		for _, proxy := range []*lab.Process{s.sender, s.receiver} {
			proxy.Signal(syscall.SIGINT)
			proxy.AwaitLog("the migration goes on")
		}
		s.from.Set(lab.Args{"max-postcopy-bandwidth": 0})
		lab.Completed(t, s.sender, s.receiver)
		s.runsAtTheDestination()
	})
	run(t, "a lost link leaves it to be recovered", func(t *testing.T) {
		s := inPostcopy(t, lab.Proxies{Both: []string{"--resume-timeout", "1s"}}, lab.Guest{})
		s.wire.SetDown(true)
		s.sender.Expect(3, "migrate-recover")
		s.receiver.Expect(3, "migrate-recover")
		s.from.AwaitMigration("postcopy-paused")
		s.to.AwaitLog("Migration paused") // it may answer no query while the guest waits for a page

		s.to.DoOutOfBand("migrate-recover", lab.Args{"uri": "unix:" + s.to.Path("again")})
		receiver, address := lab.Proxies{}.StartReceiver(t, "--to", "unix:"+s.to.Path("again"))
		sender, uri := sendFrom(t, lab.Proxies{}, address, "unix")
		s.from.Set(lab.Args{"max-postcopy-bandwidth": 0})
		s.from.Do("migrate", lab.Args{"uri": uri, "resume": true})
		lab.Completed(t, sender, receiver)
		s.runsAtTheDestination()
	})
}
