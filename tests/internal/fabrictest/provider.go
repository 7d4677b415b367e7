package fabrictest

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
)

// Port is a listener and the link that leads to it.
type Port struct {
	fabric.Listener
	Link fabric.Link
	// Dialled counts what the dialling ends do.
	Dialled *fabric.Counters
}

// Options returns options under which any warning fails the test.
func Options(t *testing.T) fabric.Options {
	return fabric.Options{Counters: new(fabric.Counters), Log: slog.New(slog.NewTextHandler(failing{t}, nil)), MaxWindow: 64 << 20}
}

type failing struct{ *testing.T }

func (f failing) Write(line []byte) (int, error) {
	f.Errorf("%s", line)
	return len(line), nil
}

// Listen listens on an address, for the test's time.
func Listen(t *testing.T, provider fabric.Provider, addr netip.Addr) Port {
	t.Helper()
	return ListenWith(t, provider, addr, Options(t))
}

// ListenWith is Listen with the options of the dialling end.
func ListenWith(t *testing.T, provider fabric.Provider, addr netip.Addr, options fabric.Options) Port {
	t.Helper()
	listener, err := provider.Listen(addr, nil, Options(t))
	check(t, err)
	t.Cleanup(listener.Close)
	p := Port{Listener: listener, Dialled: options.Counters}
	links, err := provider.Links(listener.Addrs(), options)
	check(t, err)
	p.Link = links[0]
	return p
}

// Connect makes a connection, for the test's time.
func (p Port) Connect(t *testing.T) (pair Pair) {
	t.Helper()
	greeting, answer := bytes.Repeat([]byte("g"), fabric.MaxGreeting), bytes.Repeat([]byte("a"), fabric.MaxGreeting)
	var greeted, answered []byte
	accepted := start(func() error {
		request, err := p.Accept()
		if err == nil {
			greeted, pair.Domain = request.Greeting(), request.Domain()
			pair.Far, err = request.Accept(answer)
		}
		return err
	})
	check(t, await(t, start(func() (err error) {
		pair.Near, answered, err = p.Link.Dial(t.Context(), greeting)
		return err
	})))
	t.Cleanup(pair.Near.Close)
	check(t, await(t, accepted))
	t.Cleanup(pair.Far.Close)
	if !bytes.Equal(bytes.TrimRight(greeted, "\x00"), greeting) || !bytes.Equal(bytes.TrimRight(answered, "\x00"), answer) {
		t.Fatalf("the greeting came as %q, and its answer as %q", greeted, answered)
	}
	return pair
}

func (p Port) dial(ctx context.Context) <-chan error {
	return start(func() error {
		conn, _, err := p.Link.Dial(ctx, []byte("hello"))
		if err == nil {
			conn.Close()
		}
		return err
	})
}

// TestProvider checks how a provider connects, and runs TestConns.
func TestProvider(t *testing.T, provider fabric.Provider, addr netip.Addr) {
	t.Run("a rejection carries its reason, and the next dial works", func(t *testing.T) {
		p := Listen(t, provider, addr)
		dialled := p.dial(t.Context())
		request, err := p.Accept()
		check(t, err)
		request.Reject("not today")
		var rejected *fabric.Rejected
		if err := await(t, dialled); !errors.As(err, &rejected) || rejected.Reason != "not today" {
			t.Fatalf("Dial gives %v", err)
		}
		p.Connect(t).Deliver(t)
	})
	t.Run("a dial that nobody answers ends with its context", func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		dialled := Listen(t, provider, addr).dial(ctx)
		cancel()
		if err := await(t, dialled); !errors.Is(err, context.Canceled) {
			t.Fatalf("Dial gives %v", err)
		}
	})
	t.Run("Close unblocks Accept, and later dials fail", func(t *testing.T) {
		p := Listen(t, provider, addr)
		accepted := start(func() error {
			_, err := p.Accept()
			return err
		})
		p.Close()
		if err := await(t, accepted); !errors.Is(err, fabric.ErrAborted) {
			t.Errorf("Accept gives %v", err)
		}
		if err := await(t, p.dial(t.Context())); err == nil || errors.As(err, new(*fabric.Rejected)) {
			t.Errorf("Dial gives %v", err)
		}
	})
	TestConns(t, func(t *testing.T) func() Pair {
		p := Listen(t, provider, addr)
		return func() Pair { return p.Connect(t) }
	})
}
