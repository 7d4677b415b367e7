package verbs_test

import (
	"bytes"
	"fmt"
	"net"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/command/testguest"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// discardTrace is what QEMU logs as it begins to handle a DISCARD.
const discardTrace = "loadvm_postcopy_ram_handle_discard"

// turnedListener yields a connection to the peer for each one that it has accepted.
type turnedListener struct {
	net.Listener
	peer     string
	accepted net.Conn
}

func (l *turnedListener) Accept() (_ net.Conn, err error) {
	if l.accepted, err = l.Listener.Accept(); err != nil {
		return nil, err
	}
	return net.Dial("tcp", l.peer)
}

// newReplyWire returns a wire whose cues see what the destination sends, and not the source.
func newReplyWire(t *testing.T, peer string) *lab.Wire {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	lab.Check(t, err)
	turned := &turnedListener{Listener: listener, peer: peer}
	return lab.Splice(t, turned, func() (net.Conn, error) { return turned.accepted, nil })
}

// sealReply returns the cue of the second reply that lists the blocks. The first is their table.
func sealReply() lab.Cue {
	var lists int
	return func(next []byte, _ lab.Place) bool {
		lists += bytes.Count(next, []byte(`"blocks":[`))
		return lists == 2
	}
}

// hold is what the kernel says that a destination proxy has of a guest's memory.
type hold struct {
	regions, mappings uint64
	pinned            bool
}

var regionLine = regexp.MustCompile(` mrlen (\d+) pdn (\d+) pid (\d+) `)

// watchHold returns a function that gives a proxy's hold. A lane's message buffers may go a little after the
// seal. They are told from guest memory by their size, which has an odd number of cache lines, and so is no whole pages.
func (d device) watchHold(t *testing.T, proxy *lab.Process) func() hold {
	domains := map[string]bool{}
	return func() (h hold) {
		var buffers uint64
		for _, region := range regionLine.FindAllStringSubmatch(sh(t, "rdma resource show mr dev %s", d.name), -1) {
			size, _ := strconv.ParseUint(region[1], 10, 64)

			// The kernel names the thread that has registered a region, and that may have
			// ended. So the proxy's regions are known by their protection domain.
			domain, thread := region[2], region[3]
			if _, err := os.Stat(fmt.Sprintf("/proc/%d/task/%s", proxy.PID(), thread)); err == nil {
				domains[domain] = true
			}
			switch {
			case !domains[domain]:
			case size%page != 0:
				buffers += (size/page + 1) * page
			default:
				h.regions++
			}
		}
		if len(domains) == 0 {
			t.Fatal("the kernel lists no region")
		}
		maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", proxy.PID()))
		lab.Check(t, err)
		h.mappings = uint64(bytes.Count(maps, []byte("memory-backend-memfd")))
		h.pinned = proxy.Memory("VmPin") != buffers
		return h
	}
}

// A page that is pinned or mapped while QEMU discards it may stay, and the guest
// would then read it without asking the source.
func TestVerbsPostcopyLetsGoOfTheGuestBeforeTheFirstDiscard(t *testing.T) {
	d := labDevice(t)
	for _, c := range []struct {
		name, backend, flags string
		capabilities         []string
		long                 bool
		placement            rdmaproto.Placement
	}{
		{"pinned in chunks", "", "--registration chunk", nil, false, rdmaproto.Pinned},
		{"pinned whole, with a preempt channel", "", "--registration whole", []string{"postcopy-preempt"}, true, rdmaproto.Pinned},
		// A chunk gets its key once the source has seen 7/8 of it. Under QEMU's cap the source may
		// read only 32 KiB ahead, which leaves more than half of a chunk this small to WRITEs.
		{"paged on demand", "", "--registration odp --chunk-size 64KiB", nil, true, rdmaproto.ODP},
		{"private", private, "", nil, true, rdmaproto.Staged},
	} {
		t.Run(c.name, func(t *testing.T) {
			if c.long {
				lab.Long(t)
			}
			const cold, size = testguest.Base + MiB, guestSize - testguest.Base - MiB
			from := running(t, lab.Guest{Backend: c.backend})
			lab.Fill(t, from, cold, size)
			from.Enable(append(c.capabilities, "postcopy-ram")...)
			from.Set(lab.Args{"max-bandwidth": 2 * MiB, "downtime-limit": 1})
			to := from.Guest.Start(t, "-incoming", "defer", "-trace", discardTrace)

			p := d.proxies(append(strings.Fields(c.flags), "--resume-timeout", "5m")...)
			receiver, address := p.StartReceiver(t, "--qmp", to.QMP)
			replies := newReplyWire(t, address)
			requests := lab.NewWire(t, replies.Address)
			seal, sealed := requests.HoldAt(lab.Seal), replies.HoldAt(sealReply())
			sender := p.StartSender(t, requests.Address, "--qmp", from.QMP)
			lab.Eventually(t, "some pages to be sent", func() bool { return from.Migration().RAM.Transferred > 3*MiB || sender.Exited() })
			from.Do("migrate-start-postcopy", nil)

			var before, after hold
			look := d.watchHold(t, receiver)
			seal.Do(t, func() { before = look() })
			sealed.Do(t, func() {
				// The proxy gets no time to make up for what it has left until after its answer.
				whileStopped(receiver, func() { after = look() })
				if after != (hold{}) {
					t.Errorf("the destination proxy has answered the seal while it holds %+v", after)
				}
				if strings.Contains(to.Log(), discardTrace) {
					t.Error("a DISCARD has reached QEMU before the seal was answered")
				}
			})
			to.AwaitLog(discardTrace)
			to.AwaitRunning()
			r := lab.Completed(t, sender, receiver)
			if difference := lab.Difference(t, from, to, []lab.Range{{Start: cold, Size: size, Name: "ram"}}); difference != "" {
				t.Error(difference)
			}

			lab.Placed(t, r, "ram", c.placement, "")
			between(t, "bytes placed before the switch", r.BytesDirect, 2*MiB, size)
			between(t, "bytes relayed after it", r.BytesRelayed, 2*MiB, 2*guestSize)
			shared, pinned := c.placement != rdmaproto.Staged, c.placement == rdmaproto.Pinned
			if (before.regions > 0) != shared || (before.mappings > 0) != shared || before.pinned != pinned {
				t.Errorf("before the seal, the destination proxy held %+v", before)
			}
			if shared {
				between(t, "bytes written", r.BytesRDMA, r.BytesDirect/2, r.BytesDirect)
			}
			t.Log(summary(r))
		})
	}
}
