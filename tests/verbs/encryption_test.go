package verbs_test

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"net"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/internal/source"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

func certificates(t *testing.T, host string) (dir string) {
	dir = lab.TempDir(t, "")
	lab.Run(t, lab.Binary, "certs", "--out", dir, host)
	return dir + "/" + host
}

// capture keeps all packets of an interface. Its function returns them, joined, and how many
// of their bytes are RoCE's.
func capture(t *testing.T, name string) func() (all []byte, roce uint64) {
	link, err := net.InterfaceByName(name)
	lab.Check(t, err)
	tap, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK, 0)
	lab.Check(t, err)
	t.Cleanup(func() { _ = unix.Close(tap) })
	lab.Check(t, unix.SetsockoptInt(tap, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 256*MiB))
	lab.Check(t, unix.Bind(tap, &unix.SockaddrLinklayer{Protocol: unix.ETH_P_ALL << 8, Ifindex: link.Index}))
	return func() (all []byte, roce uint64) {
		for packet := make([]byte, 64<<10); ; {
			n, err := unix.Read(tap, packet)
			if err != nil {
				return all, roce
			}
			all = append(all, packet[:n]...)
			if packet[0] == 0x45 && packet[9] == unix.IPPROTO_UDP {
				roce += uint64(n)
			}
		}
	}
}

// secret is in each page of a guest's data, amid noise, so that compression cannot hide it.
const secret = "keep it!"

func writeSecrets(t *testing.T, vm *lab.VM, size int) {
	data := make([]byte, size)
	rand.Read(data)
	for at := page / 2; at < size; at += page {
		copy(data[at:], secret)
	}
	lab.Write(t, vm, dataStart, data)
}

var trusted = []string{"--require-encryption=false"}

// The proxies have certificates, and no setting but the one that a case gives.
func TestVerbsAGuestIsEncryptedUnlessBothHostsTrustTheNetwork(t *testing.T) {
	const size = 6 * MiB
	for _, c := range []struct {
		name            string
		send, receive   []string
		encrypted, long bool
	}{
		{"by default", nil, nil, true, false},
		{"only the source trusts it", trusted, nil, true, true},
		{"only the destination trusts it", nil, trusted, true, true},
		{"both trust it", trusted, trusted, false, false},
	} {
		t.Run(c.name, func(t *testing.T) {
			if c.long {
				lab.Long(t)
			}
			h := newFarHost(t, 1)
			k := h.links[0]
			from := lab.Guest{Size: dataStart + size + lab.OddSize, Machine: "pc"}.Start(t, "-S")
			writeSecrets(t, from, size)
			from.Set(lab.Args{"max-bandwidth": MiB})
			to, captured := from.Guest.Await(t), capture(t, k.near.link)
			p := lab.Proxies{Send: c.send, Receive: c.receive, Both: []string{"--tls-dir", certificates(t, k.far.addr.String())}}
			sender, receiver := h.start(t, p, from, to)
			lab.Eventually(t, "two chunks to land", func() bool {
				return lab.Difference(t, from, to, []lab.Range{{Start: dataStart + 2*MiB, Size: page}}) == ""
			})
			var held hold
			whileFrozen(from, func() { held = k.far.watchHold(t, receiver, true)() })
			if held.mappings == 0 {
				t.Fatal("the migration has ended early")
			}
			from.Converge()
			r := lab.Completed(t, sender, receiver)
			lab.SameRAM(t, from, to)
			if r.Transport != session.RDMA || r.Encrypted != c.encrypted || receiver.Report().Encrypted != c.encrypted {
				t.Errorf("the reports are\n%+v\n%+v", r, receiver.Report())
			}
			packets, roce := captured()
			between(t, "bytes of RoCE", roce, size, 1<<40)
			shown := uint64(bytes.Count(packets, []byte(secret)))
			if c.encrypted {
				lab.Placed(t, r, "ram", rdmaproto.Staged, "RDMA is encrypted")
				between(t, "secrets in the capture", shown, 0, 0)
				between(t, "bytes written", r.BytesRDMA, 0, 0)
				between(t, "bytes pinned", r.PeakPinnedBytes, 0, 0)
				between(t, "regions of guest memory that the kernel lists", held.regions, 0, 0)
			} else {
				lab.Placed(t, r, "ram", rdmaproto.Pinned, "")
				between(t, "secrets in the capture", shown, size/page*9/10, 1<<40)
				between(t, "bytes written", r.BytesRDMA, size/8, size)
				between(t, "regions of guest memory that the kernel lists", held.regions, 1, size/MiB)
			}
			t.Log(summary(r))
		})
	}
}

// forger changes one bit of a large message, behind the encryption.
type forger struct {
	fabric.Conn
	once *sync.Once
}

func (f forger) Post(writes []fabric.Write, message [][]byte) error {
	if len(message[0]) > page {
		f.once.Do(func() { message[0][page] ^= 4 })
	}
	return f.Conn.Post(writes, message)
}

func TestVerbsAFlippedBitFailsAnEncryptedMigration(t *testing.T) {
	labDevice(t)
	settings := config.Config{TLSDir: certificates(t, "127.0.0.1"), Transport: session.RDMA, RequireEncryption: true, ResumeTimeout: lab.Patience}
	far, err := settings.Server()
	lab.Check(t, err)
	s := serve(t, far)
	client, err := settings.Client()
	lab.Check(t, err)
	near, once := client(s.address), new(sync.Once)
	near.RDMA = &meddler{dialled: func(_ fabric.Link, _ []byte, conn fabric.Conn) fabric.Conn { return forger{conn, once} }}
	from := paused(t, lab.Guest{})
	s.await(t, from.Guest)
	err = source.FromQMP(t.Context(), source.Options{Session: near, Peer: s.address, Log: quiet, Tracker: report.NewTracker("flip", report.Source, "", "")}, from.QMP, 1, nil)
	for _, err := range []error{err, s.result(t)} {
		if text := fmt.Sprint(err); !strings.Contains(text, "was changed on its way") || strings.Contains(text, "unknown") {
			t.Errorf("it ends with %v", err)
		}
	}
}
