package security

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// lengthSize is that of the field ahead of a record.
const lengthSize = 4

// hop is one direction of a connection through a [tap].
type hop struct {
	from *bufio.Reader
	to   net.Conn
}

// next returns the next record with its length, and passes on the TLS records ahead of it.
func (h hop) next() ([]byte, error) {
	for {
		header, err := h.from.Peek(lengthSize + 1)
		if err != nil {
			return nil, err
		}
		if header[0] == 0 { // no TLS record has this type
			record := make([]byte, lengthSize+binary.BigEndian.Uint32(header))
			_, err := io.ReadFull(h.from, record)
			return record, err
		}
		if _, err := io.CopyN(h.to, h.from, int64(len(header))+int64(binary.BigEndian.Uint16(header[3:]))); err != nil {
			return nil, err
		}
	}
}

func (h hop) send(records ...[]byte) error {
	_, err := h.to.Write(slices.Concat(records...))
	return err
}

// tap is a link that sees each record of an encrypted migration, and has one of them mishandled.
type tap struct {
	mishandle func(h hop, record []byte) error
	large     atomic.Int32 // records so far that must have pages

	mu       sync.Mutex // guards captured
	captured [][]byte
}

func (p *tap) carry(from, to net.Conn) {
	const page, chosen = 4096, 6
	defer from.Close()
	defer to.Close()
	for h := (hop{bufio.NewReader(from), to}); ; {
		record, err := h.next()
		if err != nil {
			return
		}
		p.mu.Lock()
		p.captured = append(p.captured, bytes.Clone(record[lengthSize:]))
		p.mu.Unlock()
		if len(record) > 2*page && p.large.Add(1) == chosen {
			err = p.mishandle(h, record)
		} else {
			err = h.send(record)
		}
		if err != nil {
			return
		}
	}
}

var guestSecret = []byte("a guest's secret")

// migrate moves a guest through the tap, and compares its RAM. It returns the sender's report and the receiver's log.
func (p *tap) migrate(t *testing.T) (report.Report, string) {
	secret := filepath.Join(lab.TempDir(t, ""), "secret")
	lab.Check(t, os.WriteFile(secret, bytes.Repeat(guestSecret, 4*lab.MiB/len(guestSecret)), 0o644))
	from, to := small.Start(t, "-device", "loader,force-raw=on,addr=0x800000,file="+secret), small.Await(t)
	from.AwaitRunning()
	proxies := lab.Proxies{Both: with(newAuthority(t).host("host"), "--transport", "tcp"), Send: []string{"--compress", "off"}}
	receiver, address := proxies.StartReceiver(t, "--qmp", to.QMP)

	listener, err := net.Listen("tcp", "127.0.0.1:0")
	lab.Check(t, err)
	var carriers sync.WaitGroup
	carriers.Go(func() {
		for near, err := listener.Accept(); err == nil; near, err = listener.Accept() {
			if far, err := net.Dial("tcp", address); err != nil {
				_ = near.Close()
			} else {
				carriers.Go(func() { p.carry(near, far) })
				carriers.Go(func() { p.carry(far, near) })
			}
		}
	})
	defer listener.Close()
	sent := lab.Completed(t, proxies.StartSender(t, listener.Addr().String(), "--qmp", from.QMP), receiver)
	_ = listener.Close()
	carriers.Wait()
	if !sent.Encrypted || sent.Reconnects != 1 {
		t.Errorf("the report is %+v", sent)
	}
	lab.MostlyDirect(t, sent)
	lab.Arrived(t, from, to)
	return sent, receiver.Log()
}

func TestACaptureHasNoPageAndNoNonceTwiceAcrossAReconnect(t *testing.T) {
	t.Parallel()
	p := tap{mishandle: func(hop, []byte) error { return errors.New("the connection breaks") }}
	sent, _ := p.migrate(t)
	// The top of a frame's batch number is zero, so these bytes of a record are its key stream.
	const first, end = 8, 14
	streams, size := map[string]bool{}, uint64(0)
	for _, record := range p.captured {
		if bytes.Contains(record, guestSecret) {
			t.Fatal("a record shows the guest's memory")
		} else if streams[string(record[first:end])] {
			t.Fatalf("two records have the key stream %x", record[first:end])
		}
		streams[string(record[first:end])], size = true, size+uint64(len(record))
	}
	if size < 4*lab.MiB || size < sent.BytesDirect-sent.BytesUnchanged {
		t.Errorf("the capture has only %d bytes: %+v", size, sent)
	}
}

func TestAMishandledRecordNeverReachesTheGuest(t *testing.T) {
	t.Parallel()
	flip := func(at func(record []byte) int) func(hop, []byte) error {
		return func(h hop, record []byte) error {
			record[at(record)] ^= 1
			return h.send(record)
		}
	}
	for name, mishandle := range map[string]func(hop, []byte) error{
		"a bit of a page is flipped": flip(func(record []byte) int { return len(record) / 2 }),
		"a bit of a tag is flipped":  flip(func(record []byte) int { return len(record) - 1 }),
		"it is replayed":             func(h hop, record []byte) error { return h.send(record, record) },
		"it is dropped":              func(hop, []byte) error { return nil },
		"the next one overtakes it": func(h hop, record []byte) error {
			later, err := h.next()
			return errors.Join(err, h.send(later, record))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			_, log := (&tap{mishandle: mishandle}).migrate(t)
			lab.Contains(t, log, "a message was changed on its way")
		})
	}
}

func TestATrickleThatNeverCompletesARecordIsNoSignOfLife(t *testing.T) {
	t.Parallel()
	p := tap{mishandle: func(h hop, record []byte) (err error) {
		for i := 0; err == nil; i++ { // the record would take a quarter of an hour
			err = h.send(record[i : i+1])
			time.Sleep(100 * time.Millisecond)
		}
		return err
	}}
	_, log := p.migrate(t)
	lab.Contains(t, log, "nothing heard from the peer for 4s")
}
