package dest_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/dest"
	"github.com/qrdma/qrdma-proxy/internal/host"
	"github.com/qrdma/qrdma-proxy/internal/placement"
	"github.com/qrdma/qrdma-proxy/internal/ram"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/ramblocks"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

const blockSize = 1 << 20

var quiet = slog.New(slog.DiscardHandler)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// watched is a medium that notes its Close.
type watched struct {
	ram.Medium
	closed atomic.Bool
}

func (w *watched) Close() {
	w.closed.Store(true)
	w.Medium.Close()
}

// mapFile returns a block as the probe finds it, and its file.
func mapFile(t *testing.T) (ram.Found, *os.File) {
	file, err := os.Create(filepath.Join(t.TempDir(), "ram"))
	check(t, err)
	t.Cleanup(func() { _ = file.Close() })
	check(t, file.Truncate(blockSize))
	memory, err := unix.Mmap(int(file.Fd()), 0, blockSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	check(t, err)
	t.Cleanup(func() { _ = unix.Munmap(memory) })
	return ram.Mapped(&ramblocks.Block{Memory: memory, Extents: []ramblocks.Extent{{Length: blockSize}}}, nil, false), file
}

// idleQEMU takes all that it is given, and says nothing.
func idleQEMU(context.Context) (net.Conn, error) {
	near, far := net.Pipe()
	go func() { _, _ = io.Copy(io.Discard, far) }()
	return near, nil
}

// offerBlocks takes a migration as far as its block list, and returns why the destination has ended.
// during runs while the probe waits.
func offerBlocks(t *testing.T, found []ram.Found, vet func() error, during func(context.Context, *session.Source)) error {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	config := session.Config{Transport: session.TCP}
	sources, ended := make(chan *session.Source, 1), make(chan error, 1)
	server := session.Server{Config: func() session.Config { return config }, Log: quiet}
	server.Admit = func(_ context.Context, s *session.Destination) (session.Handler, error) {
		return dest.New(s, dest.Options{
			Host: &host.BareDestination{Connect: idleQEMU}, Vet: vet, Budget: new(placement.Budget), Tracker: report.NewTracker("", "", "", ""),
			Probe: func(ctx context.Context, _ ram.Request) ([]ram.Found, error) {
				during(ctx, <-sources)
				return found, nil
			},
			Ended: func(err error) { ended <- err },
		}), nil
	}
	var serving sync.WaitGroup
	defer serving.Wait()
	defer func() { _ = listener.Close() }()
	serving.Go(func() { server.Serve(t.Context(), listener) })

	s, err := session.Dial(t.Context(), config, listener.Addr().String(), rdmaproto.Hello{}, quiet)
	check(t, err)
	defer s.Close()
	sources <- s
	check(t, s.Call(s.Context(), rdmaproto.Prepare{}, nil))
	check(t, s.Call(s.Context(), rdmaproto.Open{}, nil))
	request := rdmaproto.Blocks{PageSize: 4096, Record: []byte{0}}
	for i := range found {
		request.Blocks = append(request.Blocks, rdmaproto.Block{Name: fmt.Sprint("ram", i), Size: blockSize})
	}
	if s.Call(s.Context(), request, nil) == nil {
		t.Fatal("the table has come")
	}
	return <-ended
}

func TestAFailureBetweenTheProbeAndTheTableClosesEveryBlock(t *testing.T) {
	for cause, c := range map[string]struct {
		vet    func() error
		during func(context.Context, *session.Source, *os.File)
	}{
		"bypassed": {vet: func() error { return errors.New("bypassed") }},
		"cancelled": {during: func(ctx context.Context, s *session.Source, _ *os.File) {
			s.Abort(rdmaproto.Failure{Cause: "cancelled"})
			<-ctx.Done()
		}},
		"out of turn":  {during: func(ctx context.Context, s *session.Source, _ *os.File) { _ = s.Call(ctx, rdmaproto.Seal{}, nil) }},
		`block "ram0"`: {during: func(_ context.Context, _ *session.Source, file *os.File) { _ = file.Truncate(0) }},
	} {
		t.Run(cause, func(t *testing.T) {
			first, file := mapFile(t)
			last, _ := mapFile(t)
			media := []*watched{{Medium: first.Medium}, {Medium: last.Medium}}
			first.Medium, last.Medium = media[0], media[1]
			err := offerBlocks(t, []ram.Found{first, {Reason: "it is relayed"}, last}, c.vet, func(ctx context.Context, s *session.Source) {
				if c.during != nil {
					c.during(ctx, s, file)
				}
			})
			if err == nil || !strings.Contains(err.Error(), cause) {
				t.Errorf("it has ended with %v", err)
			}
			for i, medium := range media {
				if !medium.closed.Load() {
					t.Errorf("medium %d is still open", i)
				}
			}
		})
	}
}
