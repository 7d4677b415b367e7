package bench

import (
	"context"
	"encoding/json"
	"log"
	"log/slog"
	"net"
	"os"
	"runtime"
	"strconv"
	"sync"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/dest"
	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/host"
	"github.com/qrdma/qrdma-proxy/internal/intake"
	"github.com/qrdma/qrdma-proxy/internal/ram"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/internal/source"
	"github.com/qrdma/qrdma-proxy/ramblocks"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
	"github.com/qrdma/qrdma-proxy/tests/internal/memory"
)

// The parts that this program plays in a process of its own.
const (
	partVariable      = "QRDMA_BENCH_PART"
	sink              = "sink"
	discardingProxies = "discarding-proxies"
)

func playPart(part string, arguments []string) {
	listener, err := intake.ListenUnix(arguments[0])
	if err == nil {
		log.Print("listening")
		err = map[string]func(net.Listener, string) error{sink: discardAll, discardingProxies: discardWrites}[part](listener, arguments[1])
	}
	if err != nil {
		log.Fatal(err)
	}
	os.Exit(0)
}

// discardAll reads some connections to their end, the least that any sidecar does.
func discardAll(listener net.Listener, connections string) error {
	var readers sync.WaitGroup
	count, err := strconv.Atoi(connections)
	for ; count > 0 && err == nil; count-- {
		var conn net.Conn
		if conn, err = listener.Accept(); err == nil {
			readers.Go(func() {
				for buffer, err := make([]byte, mib), error(nil); err == nil; {
					_, err = conn.Read(buffer)
				}
			})
		}
	}
	readers.Wait()
	return err
}

// counts is what a discarding run adds to its report.
type counts struct {
	report.Report
	Allocations uint64
}

// discardWrites runs the source proxy over a fabric that drops each WRITE, to a peer
// that pins nothing. What is left is the work that a NIC does not take off it.
func discardWrites(fromQEMU net.Listener, toQEMU string) error {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	quiet, peer := slog.New(slog.DiscardHandler), listener.Addr().String()
	config := session.Config{Transport: session.RDMA, RDMA: lossyNetwork{new(memory.Network)}, Pinning: rdmaproto.Pinning{MaxPinned: new(uint64(64 * gib))}}
	receiver := dest.Receiver{Session: config, Log: quiet, Tracker: report.NewTracker("", report.Destination, "", ""),
		Host: func() host.Incoming { return host.Listening("unix", toQEMU) }, Probe: scratchBlocks}
	options := source.Options{Session: config, Peer: peer, Host: host.BareSource{}, Port: &intake.Port{Listener: fromQEMU},
		Log: quiet, Tracker: report.NewTracker("", report.Source, peer, "")}

	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	group, ctx := errgroup.WithContext(context.Background())
	group.Go(func() error { return receiver.Run(ctx, listener) })
	group.Go(func() error { return source.FromPort(ctx, options, 0) })
	if err := group.Wait(); err != nil {
		return err
	}
	runtime.ReadMemStats(&after)
	return json.NewEncoder(os.Stdout).Encode(counts{options.Tracker.Report(), after.Mallocs - before.Mallocs})
}

// scratchBlocks stands in for preallocated RAM, with memory that costs nothing to map.
func scratchBlocks(_ context.Context, request ram.Request) (found []ram.Found, err error) {
	for _, b := range request.Blocks {
		if b.Name != "ram" {
			found = append(found, ram.Found{Reason: "it is not the main memory"})
			continue
		}
		block := &ramblocks.Block{FileSystem: "tmpfs", Extents: []ramblocks.Extent{{Length: b.Size}}, Unnamed: true}
		if block.Memory, err = unix.Mmap(-1, 0, int(b.Size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON); err != nil {
			return nil, err
		}
		_ = unix.Madvise(block.Memory, unix.MADV_HUGEPAGE)
		found = append(found, ram.Mapped(block, nil, false))
	}
	return found, nil
}

func (s sample) addCounts(t *trial) {
	if t.proxy != nil {
		var c counts
		lab.Check(t, json.Unmarshal([]byte(t.proxy.Output()), &c))
		s[allocations] = float64(c.Allocations) * gib / float64(c.BytesDirect)
	}
}

type lossyNetwork struct{ *memory.Network }

func (n lossyNetwork) Links(addrs []string, counters *fabric.Counters) ([]fabric.Link, error) {
	links, err := n.Network.Links(addrs, counters)
	for i := range links {
		links[i] = lossyLink{links[i]}
	}
	return links, err
}

type lossyLink struct{ fabric.Link }

func (l lossyLink) Dial(ctx context.Context, greeting []byte) (fabric.Conn, []byte, error) {
	conn, answer, err := l.Link.Dial(ctx, greeting)
	return lossyConn{conn}, answer, err
}

type lossyConn struct{ fabric.Conn }

func (c lossyConn) Post(_ []fabric.Write, message [][]byte) error { return c.Conn.Post(nil, message) }
