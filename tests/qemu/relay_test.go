package qemu_test

import (
	"syscall"
	"testing"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

func TestAGuestWithoutSharedMemoryIsRelayed(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		g.Backend = "memory-backend-ram"
		vm := newest(g).Boot(t)
		for _, n := range []int{1, 3} {
			next, r := channels(n).Migrate(t, vm)
			if lab.Placed(t, r, "ram", rdmaproto.Relay, "not shared"); r.BytesDirect != 0 || r.BytesRelayed < 16*MiB {
				t.Errorf("report: %+v", r)
			}
			vm = next
		}
	})
}

func TestXBZRLEDeltasArePlacedDirectly(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		from, to := g.Boot(t), g.Await(t)
		from.Enable("xbzrle")
		from.Set(lab.Args{"downtime-limit": 1, "max-bandwidth": 8 * MiB})
		sender, receiver := lab.Proxies{}.Start(t, from, to)
		lab.Eventually(t, "deltas", func() bool {
			info := from.Migration()
			return info.XBZRLE.Pages > 100 || info.Status == "completed"
		})
		converge(from)
		lab.MostlyDirect(t, lab.Completed(t, sender, receiver))
		if from.Migration().XBZRLE.Pages == 0 {
			t.Error("QEMU sent no delta")
		}
		lab.Arrived(t, from, to)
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
		})
		run(t, "when it shows only after stripping has begun", func(t *testing.T) {
			from, to := newest(g).Boot(t), newest(g).Await(t)
			compress(from)
			compress(to)
			receiver, address := lab.Proxies{}.StartReceiver(t, "--to", listen(t, to, "unix"))
			sender, uri := sendFrom(t, lab.Proxies{}, address, "unix")
			from.Do("migrate", lab.Args{"uri": uri})
			lab.Placed(t, lab.Completed(t, sender, receiver), "ram", rdmaproto.Relay, "compression")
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
	lab.Placed(t, lab.Completed(t, sender, receiver), "ram", rdmaproto.Relay, "compressed")
	lab.Contains(t, sender.Log(), "placement=staged", "relayed from here on")
	lab.Arrived(t, from, to)
}

func TestQEMUsOwnTLSIsRelayed(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		pki := lab.TempDir(t, "")
		lab.Run(t, lab.Binary, "certs", "--out", pki, "127.0.0.1")
		for _, n := range []int{1, 2} {
			from, to := g.Boot(t), g.Await(t)
			for vm, endpoint := range map[*lab.VM]string{from: "client", to: "server"} {
				vm.Do("object-add", lab.Args{"qom-type": "tls-creds-x509", "id": "tls", "dir": pki + "/127.0.0.1", "endpoint": endpoint})
				vm.Set(lab.Args{"tls-creds": "tls"})
			}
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
func inPostcopy(t *testing.T, g lab.Guest, capabilities ...string) (from, to *lab.VM, sender, receiver *lab.Process, wire *lab.Wire) {
	lab.NeedRoot(t) // for userfaultfd
	from, to = g.Boot(t), g.Start(t, "-incoming", "defer")
	from.Enable(append(capabilities, "postcopy-ram")...)
	from.Set(lab.Args{"max-bandwidth": MiB, "max-postcopy-bandwidth": 4 * MiB})
	p := lab.Proxies{Both: []string{"--resume-timeout", "5s"}}
	receiver, address := p.StartReceiver(t, "--qmp", to.QMP)
	wire = lab.NewWire(t, address)
	sender = p.StartSender(t, wire.Address, "--qmp", from.QMP)
	from.AwaitMigration("active")
	from.Do("migrate-start-postcopy", nil)
	lab.Eventually(t, "the destination to run", func() bool { return !to.Event("RESUME").IsZero() })
	return from, to, sender, receiver, wire
}

func TestPostcopyIsRelayed(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		for name, capabilities := range map[string][]string{"plain": nil, "with a preempt channel": {"postcopy-preempt"}} {
			run(t, name, func(t *testing.T) {
				from, to, sender, receiver, wire := inPostcopy(t, newest(g), capabilities...)
				wire.Reset()
				sender.AwaitLog("the link is back")
				from.Set(lab.Args{"max-postcopy-bandwidth": 0})
				lab.Completed(t, sender, receiver)
				lab.Contains(t, sender.Log(), "postcopy is enabled")
				to.AwaitRunning()
				to.Do("stop", nil)
				if difference := lab.Difference(t, from, to, []lab.Range{{Start: 3 * MiB, Size: 60 * MiB}}); difference != "" {
					t.Error(difference)
				}
			})
		}
	})
}

func TestPostcopyIsNeverCancelled(t *testing.T) {
	t.Parallel()
	run(t, "Ctrl-C is ignored", func(t *testing.T) {
		from, to, sender, receiver, _ := inPostcopy(t, lab.Guest{})
		to.AwaitRunning()
		sender.Signal(syscall.SIGINT)
		receiver.Signal(syscall.SIGINT)
		sender.AwaitLog("the migration goes on")
		from.Set(lab.Args{"max-postcopy-bandwidth": 0})
		lab.Completed(t, sender, receiver)
	})
	run(t, "a lost link leaves it to be recovered", func(t *testing.T) {
		from, to, sender, receiver, wire := inPostcopy(t, lab.Guest{})
		wire.SetSilent(true)
		wire.Reset()
		sender.Expect(3, "migrate-recover")
		receiver.Expect(3, "migrate-recover")
		from.AwaitMigration("postcopy-paused")
		to.AwaitMigration("postcopy-paused")

		to.Do("migrate-recover", lab.Args{"uri": "unix:" + to.Path("again")})
		receiver, address := lab.Proxies{}.StartReceiver(t, "--to", "unix:"+to.Path("again"))
		sender, uri := sendFrom(t, lab.Proxies{}, address, "unix")
		from.Do("migrate", lab.Args{"uri": uri, "resume": true})
		lab.Completed(t, sender, receiver)
		to.AwaitRunning()
	})
}
