package verbs_test

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/fabric/rdma"
	"github.com/qrdma/qrdma-proxy/tests/internal/fabrictest"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// slow starts a paused guest whose migration crawls until Converge. It cannot end
// while a lane is down, since QEMU's channels wait for each other many times a second.
func slow(t *testing.T, size int) *lab.VM {
	vm := full(t, lab.Guest{Size: size, Backend: prealloc})
	vm.Set(lab.Args{"max-bandwidth": MiB})
	return vm
}

// whileFrozen keeps a migration from running to its end while a fault is set up.
func whileFrozen(source *lab.VM, fault func()) { whileStopped(source.Process, fault) }

func whileStopped(p *lab.Process, do func()) {
	p.Signal(syscall.SIGSTOP)
	defer p.Signal(syscall.SIGCONT)
	do()
}

// pinnedRings counts a sender's regions, less the one that each queue pair has for its slots.
func pinnedRings(t *testing.T, sender *lab.Process) int {
	count := func(kind string) (n int) {
		listed := sh(t, "rdma resource show %s", kind)
		threads, _ := os.ReadDir(fmt.Sprintf("/proc/%d/task", sender.PID())) // the kernel names the thread that made each
		for _, thread := range threads {
			n += strings.Count(listed, " pid "+thread.Name()+" ")
		}
		return n
	}
	return count("mr") - count("qp")
}

// awaitWrites waits for a sender to register a ring, as it does for its first WRITE.
func awaitWrites(t *testing.T, sender *lab.Process) {
	lab.Eventually(t, "the first WRITE", func() bool { return pinnedRings(t, sender) > 0 || sender.Exited() })
}

// awaitTraffic waits for each device to receive another MiB.
func awaitTraffic(t *testing.T, sender *lab.Process, devices ...device) {
	t.Helper()
	meters := map[device]func() uint64{}
	for _, d := range devices {
		meters[d] = d.meter(t)
	}
	for d, received := range meters {
		lab.Eventually(t, "traffic on "+d.name, func() bool {
			if sender.Exited() {
				t.Fatal("the migration has ended early")
			}
			return received() >= MiB
		})
	}
}

// overBothLinks returns proxies that use a far host's two links.
func (h *farHost) overBothLinks(channels string) lab.Proxies {
	first, second := h.links[0], h.links[1]
	return lab.Proxies{
		Both:    []string{"--transport", "rdma", "--resume-timeout", "5m"},
		Send:    []string{"--channels", channels, "--device", first.near.name + "," + second.near.name},
		Receive: []string{"--rdma-address", fmt.Sprint(first.far.addr, ",", second.far.addr)},
	}
}

func TestVerbsOneChannelIsSpreadOverAllLinks(t *testing.T) {
	h := newFarHost(t, 2)
	from := full(t, lab.Guest{Size: guestSize})
	to := from.Guest.Await(t)
	meters := []func() uint64{h.links[0].far.meter(t), h.links[1].far.meter(t)}

	// The session runs through a wire, so that the queue pairs can be counted at the seal.
	p := h.overBothLinks("1")
	far := p
	far.Prefix, far.Listen = h.prefix(), netip.AddrPortFrom(h.links[0].far.addr, 0).String()
	receiver, address := far.StartReceiver(t, "--qmp", to.QMP)
	wire := lab.NewWire(t, address)
	seal := wire.HoldAt(lab.Message("seal"))
	sender := p.StartSender(t, wire.Address, "--qmp", from.QMP)
	seal.Do(t, func() {
		for _, k := range h.links {
			pairs := sh(t, "rdma resource show qp link %s/1", k.near.name)
			between(t, "queue pairs on "+k.near.name, uint64(strings.Count(pairs, "type RC")), 1, 1) // this machine has no more cores than links
		}
	})
	r := lab.Completed(t, sender, receiver)
	lab.SameRAM(t, from, to)
	byRDMA(t, r)
	for i, received := range meters {
		between(t, "bytes that "+h.links[i].far.name+" has received", received(), r.BytesDirect/5, 1<<40)
	}
	t.Log(summary(r))
}

func TestVerbsLanesMoveWhenALinkDies(t *testing.T) {
	t.Run("with multifd", func(t *testing.T) { lanesMove(t, "2") })
	t.Run("with one channel", func(t *testing.T) {
		lab.Long(t)
		lanesMove(t, "1")
	})
}

func lanesMove(t *testing.T, channels string) {
	h := newFarHost(t, 2)
	first, second := h.links[0], h.links[1]
	from, onFirst := slow(t, guestSize), first.far.meter(t)
	to := from.Guest.Await(t)
	sender, receiver := h.start(t, h.overBothLinks(channels), from, to)
	awaitTraffic(t, sender, first.far, second.far)
	whileFrozen(from, func() { second.cut(t) })
	sender.AwaitLog("a link does not connect.* to " + second.far.addr.String())
	from.Converge()
	r := lab.Completed(t, sender, receiver)
	lab.SameRAM(t, from, to)
	byRDMA(t, r)
	between(t, "bytes that the first link has carried", onFirst(), r.BytesDirect*2/3, 1<<40)
	t.Log(summary(r))
}

func TestVerbsResumeOverIPv6(t *testing.T) {
	const cuts = 3
	lab.Long(t)
	h := newFarHost(t, 1)
	k, from := h.links[0], slow(t, 40*MiB)
	to := from.Guest.Await(t)
	sender, receiver := h.start(t, lab.Proxies{
		Listen: netip.AddrPortFrom(k.far.addr6(), 0).String(),
		Both:   []string{"--transport", "rdma", "--verify", "--resume-timeout", "5m"},
		Send:   []string{"--channels", "2"}, Receive: []string{"--rdma-ports", "5000-5009"},
	}, from, to)
	awaitTraffic(t, sender, k.far)
	whileFrozen(from, func() {
		lab.Contains(t, sh(t, "rdma resource show cm_id link %s", k.near.name), fmt.Sprintf("dst-addr %v:5000", k.far.addr6()))
	})
	for range cuts {
		awaitMore := func(line string) func() {
			before := strings.Count(sender.Log(), line)
			return func() {
				lab.Eventually(t, line, func() bool { return strings.Count(sender.Log(), line) > before || sender.Exited() })
			}
		}
		lost, back := awaitMore("lost the peer proxy"), awaitMore("the link is back")
		whileFrozen(from, func() { k.cut(t) })
		lost()
		k.mend(t)
		back()
		awaitTraffic(t, sender, k.far)
	}
	from.Converge()
	r := lab.Completed(t, sender, receiver)
	lab.SameRAM(t, from, to)
	byRDMA(t, r)
	between(t, "reconnects", uint64(r.Reconnects), cuts, 100)
	t.Log(summary(r))
}

func TestVerbsTheTypeOfServiceIsOnThePackets(t *testing.T) {
	const tos, roce = 26 << 2, 4791
	h := newFarHost(t, 1)
	link, err := net.InterfaceByName(h.links[0].near.link)
	lab.Check(t, err)
	pair := h.listen(t, rdma.Provider{TypeOfService: tos}).Connect(t)
	pair.Deliver(t)

	tap, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK, 0)
	lab.Check(t, err)
	defer unix.Close(tap)
	lab.Check(t, unix.Bind(tap, &unix.SockaddrLinklayer{Protocol: unix.ETH_P_ALL << 8, Ifindex: link.Index}))
	_, region := pair.Register(t, page, fabric.Pinned)
	pair.Deliver(t, fabrictest.At(region, 0, pair.Expose(t, page)))
	fabrictest.Pair{Near: pair.Far, Far: pair.Near}.Deliver(t)

	senders := map[netip.Addr]bool{}
	for packet := make([]byte, 64); ; {
		if _, err := unix.Read(tap, packet); err != nil {
			break
		}
		const connectionManager = 1 // the queue pair, whose packets the kernel marks
		if packet[0] != 0x45 || binary.BigEndian.Uint16(packet[22:]) != roce || binary.BigEndian.Uint32(packet[32:])&0xffffff == connectionManager {
			continue
		}
		if senders[netip.AddrFrom4([4]byte(packet[12:]))] = true; packet[1]&^3 != tos {
			t.Errorf("a packet has the type of service %d: %x", packet[1], packet)
		}
	}
	if len(senders) != 2 {
		t.Errorf("packets came from %v", senders)
	}
}

func TestVerbsASourceWithALargerMTUIsRefused(t *testing.T) {
	h := newFarHost(t, 1)
	k := h.links[0]
	sh(t, "ip -netns %s link set %s mtu 1500", h.namespace, k.far.link)
	port := h.listen(t, rdma.Provider{})
	_, _, err := port.Link.Dial(t.Context(), nil)
	lab.Contains(t, fmt.Sprint(err), "the source's RDMA MTU is 4096, and the destination's only 1024; give both interfaces the same MTU")

	sh(t, "ip link set %s mtu 1500", k.near.link)
	pair := port.Connect(t)
	_, region := pair.Register(t, 4*page, fabric.Pinned)
	pair.Deliver(t, fabrictest.At(region, 0, pair.Expose(t, 4*page)))
}

func TestVerbsSettingsThatCannotBeMetAreExplained(t *testing.T) {
	d := labDevice(t)
	noLeaks(t)
	fabrictest.Listen(t, &rdma.Provider{FirstPort: 5000, LastPort: 5000}, d.addr)
	for want, p := range map[string]rdma.Provider{
		"ports 5000 to 5000 are all in use": {FirstPort: 5000, LastPort: 5000},
		`there is no RDMA device "mlx5_9"`:  {Devices: []string{"mlx5_9"}},
		"no RDMA device has that address":   {Addresses: []netip.Addr{netip.MustParseAddr("127.0.0.1")}},
	} {
		listener, err := p.Listen(d.addr, nil, fabrictest.Options(t))
		if err == nil {
			listener.Close()
		}
		lab.Contains(t, fmt.Sprint(err), want)
	}
}
