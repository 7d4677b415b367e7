// Package qemu_test migrates real guests through real proxies.
package qemu_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"net"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/command/testguest"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

const MiB = lab.MiB

func TestMain(m *testing.M) {
	if addresses := os.Getenv(heirVariable); addresses == "" {
		lab.Main(m)
	} else if err := beHeir(addresses); err != nil {
		log.Fatal(err)
	}
}

func run(t *testing.T, name string, test func(*testing.T)) {
	t.Run(name, func(t *testing.T) {
		t.Parallel()
		test(t)
	})
}

// eachRelease leaves QEMU 11.1 to the long tests.
func eachRelease(t *testing.T, test func(*testing.T, lab.Guest)) {
	t.Parallel()
	for _, release := range []string{"7.2", "10.0", "11.1"} {
		run(t, "QEMU "+release, func(t *testing.T) {
			if release == "11.1" {
				lab.Long(t)
			}
			test(t, lab.Guest{QEMU: release})
		})
	}
}

// longUnless leaves a case to the long tests, unless CI has time for it.
func longUnless(t *testing.T, inCI bool) {
	t.Helper()
	if !inCI {
		lab.Long(t)
	}
}

// newest returns the guest on its QEMU's own machine type, whose stream differs from 7.2's.
func newest(g lab.Guest) lab.Guest {
	g.Machine = "pc"
	return g
}

func channels(n int) lab.Proxies { return lab.Proxies{Send: []string{"--channels", fmt.Sprint(n)}} }

// prolonged boots the guest so that its migration goes on until Converge.
func prolonged(t *testing.T, g lab.Guest) *lab.VM {
	g.Load = lab.Restless
	vm := g.Boot(t)
	vm.Prolong()
	return vm
}

func TestTheControlWithoutProxiesKeepsRAM(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		from, to := prolonged(t, g), g.Await(t)
		to.Do("migrate-incoming", lab.Args{"uri": "unix:" + to.Path("in")})
		from.Do("migrate", lab.Args{"uri": "unix:" + to.Path("in")})
		from.AwaitPass(4)
		from.Converge()
		lab.Arrived(t, from, to)
	})
}

func TestABusyGuestArrivesIntact(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		for _, g := range []lab.Guest{g, newest(g)} {
			for _, n := range []int{1, 4} {
				run(t, fmt.Sprintf("on %d channels and machine %q", n, g.Machine), func(t *testing.T) {
					from, to := prolonged(t, g), g.Await(t)
					sender, receiver := channels(n).Start(t, from, to)
					from.AwaitPass(4)
					from.Converge()
					r := lab.Completed(t, sender, receiver)
					lab.Arrived(t, from, to)
					lab.Placed(t, r, "ram", rdmaproto.Staged, "TCP")
					lab.Placed(t, r, "pc.bios", rdmaproto.Relay, isSmall)
					lab.MostlyDirect(t, r)
					lab.Contains(t, sender.Log(), "using TCP, not RDMA")
				})
			}
		}
	})
}

func TestALinuxGuestArrivesIntact(t *testing.T) {
	t.Parallel()
	for _, release := range []string{"7.2", "10.0"} {
		run(t, "QEMU "+release, func(t *testing.T) {
			longUnless(t, release == "10.0")
			vm := lab.Guest{QEMU: release, Machine: "pc", Linux: true, Size: 192*MiB + lab.OddSize}.Boot(t)
			for _, n := range []int{1, 2} {
				var r report.Report
				vm, r = channels(n).Migrate(t, vm)
				lab.MostlyDirect(t, r)
			}
		})
	}
}

func TestTheComparisonCatchesADroppedPage(t *testing.T) {
	t.Parallel()
	from, to := lab.Guest{}.Boot(t), lab.Guest{}.Await(t)
	const page = 32 * MiB
	lab.Fill(t, from, page, 4096)
	receiver, address := lab.Proxies{}.StartReceiver(t, "--qmp", to.QMP)
	wire := lab.NewWire(t, address)
	var aim []byte // the WRITE's entry on the TCP fabric: length, address
	aim = append(aim, 0, 0, 0x10, 0, 0, 0, 0, 0, page>>24, 0, 0, 0)
	wire.Tamper(func(data []byte) {
		if i := bytes.Index(data, aim); i >= 0 {
			data[i+len(aim)-2] = 0x10 // it lands in the next page
		}
	})
	lab.Completed(t, channels(1).StartSender(t, wire.Address, "--qmp", from.QMP, "--compress", "off"), receiver)
	lab.Contains(t, lab.Difference(t, from, to, lab.RAM(t, from)), "pages differ, the first at 0x2000000")
}

func TestTheGuestNoticesAWrongPage(t *testing.T) {
	t.Parallel()
	vm := lab.Guest{}.Boot(t)
	vm.Do("stop", nil)
	lab.Fill(t, vm, testguest.Base+MiB, 2*4096) // it may be about to rewrite one of them
	vm.Do("cont", nil)
	if err := testguest.AwaitSweeps(t.Context(), vm.Path("serial"), 2); !errors.Is(err, testguest.ErrCorrupt) {
		t.Errorf("the guest runs on: %v", err)
	}
}

func TestTheGuestNoticesAChangeInAWatchedPage(t *testing.T) {
	t.Parallel()
	g := watchful(lab.Guest{}, lab.Private)
	for name, address := range map[string]int{"the first page": 0, "a cold page": testguest.Base + g.Load.Hot, "the last page": g.Size - 4096} {
		run(t, name, func(t *testing.T) {
			vm := g.Boot(t)
			lab.Write(t, vm, uint64(address), []byte("else"))
			if err := testguest.AwaitSweeps(t.Context(), vm.Path("serial"), 2); !errors.Is(err, testguest.ErrCorrupt) {
				t.Errorf("the guest runs on: %v", err)
			}
		})
	}
}

func TestTheGuestResumesOnlyIfItWasRunning(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		first, second, third := g.Boot(t), g.Start(t, "-incoming", "defer"), g.Start(t, "-incoming", "defer")
		sender, receiver := lab.Proxies{}.Start(t, first, second)
		r := lab.Completed(t, sender, receiver)
		if second.State() != "running" || r.DowntimeMS == nil || second.Event("RESUME").Before(first.Event("MIGRATIONcompleted")) {
			t.Fatalf("the destination is %s, or ran before the source had completed: %+v", second.State(), r)
		}
		second.AwaitRunning()

		second.Do("stop", nil)
		sender, receiver = lab.Proxies{}.Start(t, second, third)
		lab.Completed(t, sender, receiver)
		lab.Arrived(t, second, third)
	})
}

// listen has a waiting QEMU listen, and returns the URI.
func listen(t *testing.T, vm *lab.VM, network string) string {
	if network == "unix" {
		vm.Do("migrate-incoming", lab.Args{"uri": "unix:" + vm.Path("in")})
		return "unix:" + vm.Path("in")
	}
	vm.Do("migrate-incoming", lab.Args{"uri": network + ":0"})
	var info struct {
		Addresses []struct{ Host, Port string } `json:"socket-address"`
	}
	lab.Check(t, vm.Try("query-migrate", nil, &info))
	return "tcp:" + net.JoinHostPort(info.Addresses[0].Host, info.Addresses[0].Port)
}

// sendFrom starts send --from on a socket, and returns the URI for QEMU.
func sendFrom(t *testing.T, p lab.Proxies, peer, network string) (*lab.Process, string) {
	uri := network + ":0"
	if network == "unix" {
		uri = "unix:" + lab.TempDir(t, "") + "/out"
	}
	sender := p.StartSender(t, peer, "--from", uri)
	return sender, sender.AwaitLog(`listening.* uri=(\S+)\n`)
}

func TestSomebodyElseStartsTheMigration(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		for _, c := range []struct {
			name, network string
			capabilities  []string
			managed       bool
		}{
			{"over unix sockets", "unix", nil, false},
			{"over unix sockets with multifd and a return path", "unix", []string{"multifd", "return-path"}, false},
			{"over tcp", "tcp:127.0.0.1", []string{"return-path"}, false},
			{"over IPv6 with multifd", "tcp:[::1]", []string{"multifd"}, false},
			{"to a QEMU that the proxy sets up for multifd", "unix", []string{"multifd"}, true},
		} {
			run(t, c.name, func(t *testing.T) {
				from, to := newest(g).Boot(t), newest(g).Await(t)
				from.Enable(c.capabilities...)
				target, p := []string{"--qmp", to.QMP}, lab.Proxies{}
				if !c.managed {
					to.Enable(c.capabilities...)
					target = []string{"--to", listen(t, to, c.network)}
				}
				if strings.Contains(c.network, "::1") {
					p.Listen = "[::1]:0"
				}
				receiver, address := p.StartReceiver(t, target...)
				sender, uri := sendFrom(t, p, address, c.network)
				from.Do("migrate", lab.Args{"uri": uri})
				lab.MostlyDirect(t, lab.Completed(t, sender, receiver))
				lab.Arrived(t, from, to)
			})
		}
	})
}

// Without a return path, QEMU completes and hangs up as soon as its sockets have taken the stream. The proxy
// cannot prevent that where a relay is in between.
func TestTheSourceMayCompleteBeforeAnyPageIsPlaced(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		g.Size, g.Load = 16*MiB+lab.OddSize, testguest.Load{Hot: 16 << 10, Rate: MiB}
		from, to := newest(g).Boot(t), newest(g).Await(t)
		from.Enable("multifd")
		receiver, address := lab.Proxies{}.StartReceiver(t, "--qmp", to.QMP)
		wire := lab.NewWire(t, address)
		blocks := wire.HoldAt(lab.Message("blocks"))
		sender, uri := sendFrom(t, lab.Proxies{}, wire.Address, "tcp:127.0.0.1")
		from.Do("migrate", lab.Args{"uri": "tcp:" + lab.NewWire(t, strings.TrimPrefix(uri, "tcp:")).Address})
		blocks.Do(t, func() { from.AwaitMigration("completed") })
		lab.Completed(t, sender, receiver)
		lab.Arrived(t, from, to)
	})
}

func TestExecStartsTheProxy(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		for _, capabilities := range [][]string{nil, {"return-path"}} {
			from, to := g.Boot(t), g.Start(t, "-incoming", "defer")
			from.Enable(capabilities...)
			receiver, address := lab.Proxies{}.StartReceiver(t, "--qmp", to.QMP)
			from.Do("migrate", lab.Args{"uri": "exec:" + strings.Join(lab.Proxies{}.Command("send", "--from", "stdio", "--peer", address), " ")})
			receiver.Expect(0)
			var r report.Report
			lab.Check(t, json.Unmarshal([]byte(from.AwaitLog(`(\{"id".*)\n`)), &r))
			if lab.MostlyDirect(t, r); r.Status != report.Completed {
				t.Errorf("report: %+v", r)
			}
			from.AwaitMigration("completed")
			to.AwaitRunning()
		}
		from, to := g.Boot(t), g.Await(t)
		receiver, address := lab.Proxies{}.StartReceiver(t, "--to", listen(t, to, "unix"))
		from.Do("migrate", lab.Args{"uri": "exec:" + strings.Join(lab.Proxies{}.Command("send", "--from", "stdio", "--peer", address), " ")})
		receiver.Expect(0)
		lab.Arrived(t, from, to)
	})
}

func TestADestinationWithoutAHoldGetsAWarning(t *testing.T) {
	t.Parallel()
	from, to := lab.Guest{}.Boot(t), lab.Guest{}.Start(t, "-incoming", "defer")
	receiver, address := lab.Proxies{}.StartReceiver(t, "--to", listen(t, to, "unix"))
	lab.Completed(t, lab.Proxies{}.StartSender(t, address, "--qmp", from.QMP), receiver)
	lab.Contains(t, receiver.Log(), "has no -S")
	to.AwaitRunning()
}

func TestATerminalShowsProgressAndASummary(t *testing.T) {
	t.Parallel()
	from, to := prolonged(t, lab.Guest{}), lab.Guest{}.Await(t)
	receiver, address := lab.Proxies{}.StartReceiver(t, "--qmp", to.QMP)
	terminal := lab.Start(t, lab.NeedProgram(t, "script"), "-qec", fmt.Sprintf("%s send --insecure --peer %s --qmp %s", lab.Binary, address, from.QMP), os.DevNull)
	bar := regexp.MustCompile(`\[#+ *\]  \d+ MiB  [\d.]+ MiB/s  pass \d+  not converging.*\n.*placing, .* left, dirtying [\d.]+ [KM]iB/s, limited by cap`)
	lab.Eventually(t, "a progress bar", func() bool { return bar.MatchString(terminal.Output()) })
	from.Converge()
	terminal.Expect(0)
	receiver.Expect(0)
	lab.Contains(t, terminal.Output(), "Migration completed", "not encrypted", "staged     the transport is TCP")
}

func TestTheDemoRunsAnywhere(t *testing.T) {
	t.Parallel()
	lab.NeedProgram(t, "qemu-system-x86_64")
	demo := lab.Start(t, "env", "-C", "/", longTMPDIR(t), lab.Binary, "demo", "--json")
	demo.Expect(0, "memory is intact")
	lab.MostlyDirect(t, demo.Report())
}
