package tcp

import (
	"bytes"
	"io"
	"net"
	"slices"
	"sync"
	"testing"
	"testing/iotest"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
)

// tape is a socket that reads from one place and writes to another.
type tape struct {
	net.Conn
	in  io.Reader
	out bytes.Buffer
}

func (t *tape) Read(p []byte) (int, error)  { return t.in.Read(p) }
func (t *tape) Write(p []byte) (int, error) { return t.out.Write(p) }

func encrypted(socket net.Conn, dialled bool) *Conn {
	c := New(socket, new(fabric.Counters))
	c.Encrypt(fabric.NewRecords(make([]byte, 32), "512 1", dialled))
	return c
}

// Whatever arrives, the messages are just those whose records have come unchanged, in order, from the start.
func FuzzReceive(f *testing.F) {
	messages := [][]byte{[]byte("first"), {}, bytes.Repeat([]byte("page"), readAhead/2), []byte("last")}
	var sent tape
	var ends []int
	sender := encrypted(&sent, true)
	for _, message := range messages {
		if err := sender.Post(nil, [][]byte{message}); err != nil {
			f.Fatal(err)
		}
		ends = append(ends, sent.out.Len())
	}
	genuine := sent.out.Bytes()
	f.Add(genuine, false)
	f.Add(genuine[:len(genuine)-1], true)
	f.Add(genuine[ends[0]:], false)
	f.Add(slices.Concat(genuine[:ends[0]], genuine), true)
	f.Add(slices.Concat(genuine[:ends[1]], []byte{0, 0, 0, 1, 0}), false)
	f.Add([]byte{0xff, 0xff, 0xff, 0xff}, false)

	f.Fuzz(func(t *testing.T, wire []byte, byteByByte bool) {
		in := io.Reader(bytes.NewReader(wire))
		if byteByByte {
			in = iotest.OneByteReader(in)
		}
		c := encrypted(&tape{in: in}, false)
		for i := 0; ; i++ {
			got, err := c.Receive()
			if cap(c.in) > 2*maxMessage {
				t.Fatalf("the peer has made it allocate %d bytes", cap(c.in))
			}
			if intact := i < len(ends) && bytes.HasPrefix(wire, genuine[:ends[i]]); !intact {
				if err == nil || got != nil {
					t.Fatalf("message %d was never sent, and is %q: %v", i, got, err)
				}
				return
			}
			if err != nil || !bytes.Equal(got, messages[i]) {
				t.Fatalf("message %d is %q: %v", i, got, err)
			}
		}
	})
}

func TestOutgoingIsWhatThePeersHostHasNotTaken(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	near, err := net.Dial("tcp", listener.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	far, err := listener.Accept()
	if err != nil {
		t.Fatal(err)
	}
	defer far.Close()

	c := New(near, new(fabric.Counters))
	await := func(what string, holds func(outgoing int) bool) {
		t.Helper()
		for began := time.Now(); !holds(c.Outgoing()); time.Sleep(time.Millisecond) {
			if time.Since(began) > time.Minute {
				t.Fatalf("%s, %d bytes are outgoing", what, c.Outgoing())
			}
		}
	}
	if err := c.Post(nil, [][]byte{[]byte("fits into the peer's buffer")}); err != nil {
		t.Fatal(err)
	}
	await("with a message unread", func(n int) bool { return n == 0 })

	var posting sync.WaitGroup
	posting.Go(func() {
		for message := [][]byte{make([]byte, maxMessage)}; ; {
			if c.Post(nil, message) != nil {
				return
			}
		}
	})
	await("with the peer's buffer full", func(n int) bool { return n > 0 })
	c.Abort()
	posting.Wait()
	await("once closed", func(n int) bool { return n == 0 })
}
