package verbs_test

import (
	"bytes"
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

// capture keeps all packets of an interface, until its function returns those of RoCE, joined.
func capture(t *testing.T, name string) func() []byte {
	link, err := net.InterfaceByName(name)
	lab.Check(t, err)
	tap, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK, 0)
	lab.Check(t, err)
	t.Cleanup(func() { _ = unix.Close(tap) })
	lab.Check(t, unix.SetsockoptInt(tap, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 256*MiB))
	lab.Check(t, unix.Bind(tap, &unix.SockaddrLinklayer{Protocol: unix.ETH_P_ALL << 8, Ifindex: link.Index}))
	return func() (all []byte) {
		for packet := make([]byte, 64<<10); ; {
			n, err := unix.Read(tap, packet)
			if err != nil {
				return all
			}
			if packet[0] == 0x45 && packet[9] == unix.IPPROTO_UDP {
				all = append(all, packet[:n]...)
			}
		}
	}
}

func TestVerbsACaptureHoldsNoByteOfAnEncryptedGuest(t *testing.T) {
	const secret, size = "what the guest keeps to itself. ", 2 * MiB
	for _, encrypted := range []bool{true, false} {
		t.Run(fmt.Sprint("encrypted ", encrypted), func(t *testing.T) {
			if !encrypted {
				lab.Long(t)
			}
			h := newFarHost(t, 1)
			from := lab.Guest{Size: 8 * MiB, Machine: "pc", Backend: prealloc}.Start(t, "-S")
			lab.Write(t, from, dataStart, bytes.Repeat([]byte(secret), size/len(secret)))
			to, captured := from.Guest.Await(t), capture(t, h.links[0].near.link)
			p := lab.Proxies{Send: []string{"--channels", "2"}, Receive: []string{fmt.Sprint("--require-encryption=", encrypted)},
				Both: []string{"--transport", "rdma", "--compress", "off", "--tls-dir", certificates(t, h.links[0].far.addr.String())}}
			sender, receiver := h.start(t, p, from, to)
			r := lab.Completed(t, sender, receiver)
			lab.SameRAM(t, from, to)
			packets := captured()
			between(t, "bytes captured", uint64(len(packets)), size, 1<<40)
			if shown := bytes.Contains(packets, []byte(secret[:8])); shown == encrypted || r.Encrypted != encrypted || r.Transport != session.RDMA {
				t.Errorf("the capture shows the guest: %t; %+v", shown, r)
			}
			if encrypted {
				lab.Placed(t, r, "ram", rdmaproto.Staged, "RDMA is encrypted")
				between(t, "bytes pinned", r.PeakPinnedBytes, 0, 0)
			}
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
