package verbs_test

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"fmt"
	"net"
	"strings"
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

// capture keeps all packets of an interface. Its function returns them, joined, and those
// that are RoCE's.
func capture(t *testing.T, name string) func() (all []byte, roce [][]byte) {
	link, err := net.InterfaceByName(name)
	lab.Check(t, err)
	tap, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK, 0)
	lab.Check(t, err)
	t.Cleanup(func() { _ = unix.Close(tap) })
	lab.Check(t, unix.SetsockoptInt(tap, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 256*MiB))
	lab.Check(t, unix.Bind(tap, &unix.SockaddrLinklayer{Protocol: unix.ETH_P_ALL << 8, Ifindex: link.Index}))
	return func() (all []byte, roce [][]byte) {
		for packet := make([]byte, 64<<10); ; {
			n, err := unix.Read(tap, packet)
			if err != nil {
				return all, roce
			}
			all = append(all, packet[:n]...)
			if packet[0] == 0x45 && packet[9] == unix.IPPROTO_UDP {
				roce = append(roce, bytes.Clone(packet[:n]))
			}
		}
	}
}

// alike counts the messages that begin as an earlier one does. Many frames do, and their records
// would too if a nonce came twice under one key.
func alike(roce [][]byte) (count uint64) {
	const transport, payload, sendFirst, sendOnly, message = 28, 40, 0, 4, 1
	seen, starts := map[string]bool{}, map[string]bool{}
	for _, p := range roce {
		if len(p) < payload+12 || p[transport] != sendFirst && p[transport] != sendOnly || p[payload+2] != message {
			continue
		}
		// A packet that is sent again has the same host, queue pair and number.
		id, start := fmt.Sprintf("%x%x%x", p[16:20], p[transport+5:][:3], p[transport+9:][:3]), string(p[payload+4:][:8])
		if !seen[id] && starts[start] {
			count++
		}
		seen[id], starts[start] = true, true
	}
	return count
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
			whileFrozen(from, func() { held = k.far.watchHold(t, receiver)() })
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
			between(t, "bytes of RoCE", uint64(fabric.Size(roce)), size, 1<<40)
			shown := uint64(bytes.Count(packets, []byte(secret)))
			if c.encrypted {
				lab.Placed(t, r, "ram", rdmaproto.Staged, "RDMA is encrypted")
				between(t, "secrets in the capture", shown, 0, 0)
				between(t, "messages that begin alike", alike(roce), 0, 0)
				between(t, "bytes written", r.BytesRDMA, 0, 0)
				between(t, "bytes pinned", r.PeakPinnedBytes, 0, 0)
				between(t, "regions of guest memory that the kernel lists", held.regions, 0, 0)
			} else {
				lab.Placed(t, r, "ram", rdmaproto.Pinned, "")
				between(t, "secrets in the capture", shown, size/page*9/10, 1<<40)
				between(t, "messages that begin alike", alike(roce), 1, 1<<40)
				between(t, "bytes written", r.BytesRDMA, size/8, size)
				between(t, "regions of guest memory that the kernel lists", held.regions, 1, size/MiB)
			}
			t.Log(summary(r))
		})
	}
}

// forger is a connection that encrypts by itself, so that it can post other records in the place of each.
type forger struct {
	fabric.Conn
	records *fabric.Records
	forge   func(conn fabric.Conn, record []byte) [][]byte
}

func (f *forger) Encrypt(records *fabric.Records) { f.records = records }
func (f *forger) MaxMessage() int                 { return f.Conn.MaxMessage() - fabric.RecordOverhead }

func (f *forger) Post(_ []fabric.Write, message [][]byte) (err error) {
	for _, record := range f.forge(f.Conn, f.records.Seal(nil, message)) {
		err = cmp.Or(err, f.Conn.Post(nil, [][]byte{record}))
	}
	return err
}

func (f *forger) Receive() ([]byte, error) {
	record, err := f.Conn.Receive()
	if err != nil {
		return nil, err
	}
	return f.records.Open(nil, record)
}

func TestVerbsAForgedRecordFailsAnEncryptedMigration(t *testing.T) {
	labDevice(t)
	settings := config.Config{TLSDir: certificates(t, "127.0.0.1"), Transport: session.RDMA, RequireEncryption: true, ResumeTimeout: lab.Patience}
	far, err := settings.Server()
	lab.Check(t, err)
	client, err := settings.Client()
	lab.Check(t, err)
	var first []byte // of the first connection
	var broken fabric.Conn
	// Each says what is posted for a record, and only those with pages are larger than a page.
	for name, forge := range map[string]func(fabric.Conn, []byte) [][]byte{
		"a flipped bit": func(_ fabric.Conn, record []byte) [][]byte {
			if len(record) > page {
				record[page] ^= 4
			}
			return [][]byte{record}
		},
		"a repeated record": func(_ fabric.Conn, record []byte) [][]byte {
			if len(record) > page {
				return [][]byte{record, record}
			}
			return [][]byte{record}
		},
		// It has the right number, so only a new key can refuse it.
		"the first record of the lane's last connection": func(conn fabric.Conn, record []byte) [][]byte {
			switch {
			case first == nil:
				first = record
			case broken == nil && len(record) > page:
				broken = conn
				conn.Abort()
			case broken != nil && conn != broken && len(first) > 0:
				record, first = first, []byte{}
			}
			return [][]byte{record}
		},
	} {
		t.Run(name, func(t *testing.T) {
			s, from := serve(t, far), paused(t, lab.Guest{})
			near := client(s.address)
			near.PoolSize = 1
			near.RDMA = &meddler{dialled: func(_ fabric.Link, _ []byte, conn fabric.Conn) fabric.Conn { return &forger{Conn: conn, forge: forge} }}
			s.await(t, from.Guest)
			err := source.FromQMP(t.Context(), source.Options{Session: near, Peer: s.address, Log: quiet, Tracker: report.NewTracker("forged", report.Source, "", "")}, from.QMP, 1, nil)
			for _, err := range []error{err, s.result(t)} {
				if text := fmt.Sprint(err); !strings.Contains(text, "was changed on its way") || strings.Contains(text, "unknown") {
					t.Errorf("it ends with %v", err)
				}
			}
		})
	}
}

func TestVerbsAStreamThatIsAllRelayedCrossesByRDMA(t *testing.T) {
	d := labDevice(t)
	from, dir := paused(t, lab.Guest{}), certificates(t, "127.0.0.1")
	to := from.Guest.Await(t)
	for vm, endpoint := range map[*lab.VM]string{from: "client", to: "server"} {
		vm.Do("object-add", lab.Args{"qom-type": "tls-creds-x509", "id": "tls", "dir": dir, "endpoint": endpoint})
		vm.Set(lab.Args{"tls-creds": "tls", "tls-hostname": "127.0.0.1"})
	}
	p, received := d.proxies("--tls-dir", certificates(t, d.addr.String())), d.meter(t)
	p.Send = []string{"--channels", "2"}
	sender, receiver := p.Start(t, from, to)
	r := lab.Completed(t, sender, receiver)
	lab.SameRAM(t, from, to)
	if r.Transport != session.RDMA || !r.Encrypted || r.BytesDirect > 0 {
		t.Errorf("the report: %+v", r)
	}
	between(t, "bytes that the device has received", received(), max(dataSize, r.BytesRelayed), 1<<40)
}
