package intake

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func quietPair(t *testing.T) (qemu net.Conn, q *quietConn) {
	listener, err := ListenUnix(filepath.Join(t.TempDir(), "s"))
	check(t, err)
	defer listener.Close()
	qemu, err = net.Dial("unix", listener.Addr().String())
	check(t, err)
	accepted, err := listener.AcceptUnix()
	check(t, err)
	q, err = quieten(accepted)
	check(t, err)
	check(t, q.SetDeadline(time.Now().Add(time.Minute)))
	t.Cleanup(func() { _, _ = qemu.Close(), q.Close() })
	return qemu, q
}

func TestAQuietConnMissesNoWakeUp(t *testing.T) {
	qemu, q := quietPair(t)
	sent, random := make([]byte, 4<<20), rand.NewChaCha8([32]byte{})
	_, _ = random.Read(sent)
	go func() { // it waits for each piece to be read, so that the reader waits too
		defer qemu.Close()
		for rest := sent; len(rest) > 0; {
			n, _ := qemu.Write(rest[:min(len(rest), 1+int(random.Uint64()%1000))])
			if _, err := qemu.Read(make([]byte, 1)); err != nil {
				return
			}
			rest = rest[n:]
		}
	}()
	var got []byte
	for buffer := make([]byte, 1000); ; {
		n, err := q.Read(buffer)
		if errors.Is(err, io.EOF) {
			break
		}
		check(t, err)
		got = append(got, buffer[:n]...)
		_, err = q.Write([]byte{0})
		check(t, err)
	}
	if !bytes.Equal(got, sent) {
		t.Errorf("%d bytes were sent, and %d others have come", len(sent), len(got))
	}
}

func TestAQuietConnsReadCanBeInterrupted(t *testing.T) {
	qemu, q := quietPair(t)
	check(t, q.SetDeadline(time.Now().Add(time.Millisecond)))
	if _, err := q.Read(make([]byte, 1)); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatalf("a deadline gives %v", err)
	}
	check(t, q.SetDeadline(time.Now().Add(time.Minute)))
	time.AfterFunc(time.Millisecond, func() { _, _ = qemu.Write([]byte{0}) })
	_, err := q.Read(make([]byte, 1))
	check(t, err)
	time.AfterFunc(time.Millisecond, func() { _ = q.Close() })
	if _, err := q.Read(make([]byte, 1)); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatalf("closing gives %v", err)
	}
}
