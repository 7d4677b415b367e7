package intake

import (
	"bytes"
	"io"
	"math/rand/v2"
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

func TestAPipeThatCannotShrinkAtOnceDoesSoBeforeItIsReadAgain(t *testing.T) {
	const head, held, size = 100, 48 << 10, 8 << 10
	in, out, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer in.Close()
	defer out.Close()
	stream := make([]byte, head+held)
	_, _ = rand.NewChaCha8([32]byte{}).Read(stream)
	if _, err := out.Write(stream[head:]); err != nil {
		t.Fatal(err)
	}

	// This is the state after a try that QEMU has won.
	c := Channel{Conn: pipes{in, out}, Head: bytes.Clone(stream[:head])}
	if err := c.Restrict(0, size); err != nil || len(c.Head) != head {
		t.Fatalf("%d bytes are read ahead: %v", len(c.Head), err)
	}
	got := make([]byte, len(stream))
	if _, err := io.ReadFull(&c, got[:head+1]); err != nil {
		t.Fatal(err)
	}
	if now, err := unix.FcntlInt(out.Fd(), unix.F_GETPIPE_SZ, 0); err != nil || now != max(2*size, os.Getpagesize()) {
		t.Errorf("the pipe takes %d bytes: %v", now, err)
	}
	if _, err := io.ReadFull(&c, got[head+1:]); err != nil || !bytes.Equal(got, stream) {
		t.Errorf("the stream has changed: %v", err)
	}
}
