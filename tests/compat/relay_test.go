package compat_test

import (
	"bufio"
	"io"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/command/testguest"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// relay takes all of a QEMU's channels, and then connects them to each of some
// unix sockets. It has no return path.
type relay struct {
	t        *testing.T
	channels int
	order    []int // of connecting: 0 is the main channel, and 1 is multifd's first
	targets  []string
	// overtake lets the block list go before later channels have connected, which
	// QEMU itself never does.
	overtake bool
	// beforeLast, if set, is called before the last channel connects, and lag
	// between reading bytes and passing them on.
	beforeLast, lag func()
	// silence is how long the last channel says nothing after it has connected.
	silence time.Duration
}

func newRelay(t *testing.T, channels int, order []int, targets ...string) *relay {
	for len(order) < channels {
		order = append(order, len(order))
	}
	return &relay{t: t, channels: channels, order: order, targets: targets}
}

// start returns the URI for QEMU.
func (r *relay) start() string {
	listener, err := net.Listen("unix", lab.TempDir(r.t, "")+"/relay")
	lab.Check(r.t, err)
	var running sync.WaitGroup
	r.t.Cleanup(running.Wait)
	r.closeAtEnd(listener)
	running.Go(func() {
		inputs := r.accept(listener)
		for i, channel := range r.order {
			if inputs == nil {
				return
			} else if i == len(r.order)-1 && r.beforeLast != nil {
				r.beforeLast()
			}
			var silence time.Duration
			if i == len(r.order)-1 {
				silence = r.silence
			}
			carry := r.connect(inputs[channel], silence)
			if channel == 0 && !r.overtake {
				defer running.Go(carry)
			} else {
				running.Go(carry)
			}
		}
	})
	return "unix:" + listener.Addr().String()
}

func (r *relay) closeAtEnd(c io.Closer) {
	go func() {
		<-r.t.Context().Done()
		_ = c.Close()
	}()
}

// accept returns the channels by their numbers, or nil if the test has ended.
func (r *relay) accept(listener net.Listener) []*bufio.Reader {
	const greeting, idAt = 25, 24
	inputs := make([]*bufio.Reader, r.channels)
	var unsorted []*bufio.Reader
	for range r.channels {
		conn, err := listener.Accept()
		if err != nil {
			return nil
		}
		r.closeAtEnd(conn)
		unsorted = append(unsorted, bufio.NewReaderSize(conn, 256<<10))
	}
	// QEMU connects the main channel first, and may keep it silent for a while.
	inputs[0] = unsorted[0]
	for _, input := range unsorted[1:] {
		head, err := input.Peek(greeting)
		if err != nil {
			return nil
		}
		inputs[1+head[idAt]] = input
	}
	return inputs
}

// connect passes on a channel's first bytes, unless it is to be silent for a while, and
// returns what carries the rest.
func (r *relay) connect(input *bufio.Reader, silence time.Duration) (carry func()) {
	var outputs []net.Conn
	for _, target := range r.targets {
		conn, err := net.Dial("unix", target)
		if err != nil {
			r.t.Error(err)
			return func() {}
		}
		r.closeAtEnd(conn)
		outputs = append(outputs, conn)
	}
	buffer := make([]byte, input.Size())
	step := func(limit int) bool {
		n, err := input.Read(buffer[:limit])
		if r.lag != nil {
			r.lag()
		}
		for _, output := range outputs {
			_, _ = output.Write(buffer[:n]) // the target's own exit tells more
		}
		return err == nil
	}
	const magic = 4
	more := true
	if silence == 0 {
		more = step(magic)
	}
	return func() {
		time.Sleep(silence)
		for more {
			more = step(len(buffer))
		}
		for _, output := range outputs {
			_ = output.(*net.UnixConn).CloseWrite()
		}
	}
}

// awaitSweeps is AwaitRunning for any goroutine. It leaves failures to the test.
func awaitSweeps(t *testing.T, vm *lab.VM) {
	_ = testguest.AwaitSweeps(t.Context(), vm.Path("serial"), 2)
}
