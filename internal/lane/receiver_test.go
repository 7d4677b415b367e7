package lane

import (
	"context"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/shrink"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

func frame(seq uint64, op rdmaproto.Op, payload []byte) []byte {
	op.Length = uint32(len(payload))
	return append((&rdmaproto.Frame{Seq: seq, Ops: []rdmaproto.Op{op}}).AppendHeader(nil), payload...)
}

func packedFrame(codec rdmaproto.Codec, inner []byte) []byte {
	op := rdmaproto.Op{Kind: rdmaproto.OpPacked, Block: uint16(codec), Offset: uint64(len(inner))}
	return frame(1, op, new(shrink.Worker).Pack(codec, inner, nil))
}

func receive(messages ...[]byte) error {
	r := newReceiver(&run{Lane: &Lane{Stream: sinkFunc(func([]byte) {}), Pages: slowSink(0)}})
	for _, message := range messages {
		if err := r.frame.Decode(message); err != nil {
			return err
		}
		if err := r.take(context.Background(), len(message)); err != nil {
			return err
		}
	}
	return nil
}

func TestAPackedFrameIsBoundedAndChecked(t *testing.T) {
	inner := frame(0, rdmaproto.Op{Kind: rdmaproto.OpBytes}, text()[:5000])
	piece := frame(0, rdmaproto.Op{Kind: rdmaproto.OpPacked, Offset: rdmaproto.MaxPacked}, make([]byte, rdmaproto.MaxPacked/2))
	for want, messages := range map[string][][]byte{
		"":                  {packedFrame(rdmaproto.CodecMinLZ, inner), packedFrame(rdmaproto.CodecZstd, inner)},
		"inside another":    {packedFrame(rdmaproto.CodecMinLZ, packedFrame(rdmaproto.CodecMinLZ, inner))},
		"of more than":      {piece, piece, piece},
		"more than 2097152": {frame(1, rdmaproto.Op{Kind: rdmaproto.OpPacked, Block: 1, Offset: 1 << 40}, []byte{0})},
		"codec 9":           {frame(1, rdmaproto.Op{Kind: rdmaproto.OpPacked, Block: 9, Offset: 1}, []byte{0})},
		"in the middle":     {piece, frame(1, rdmaproto.Op{Kind: rdmaproto.OpBytes}, nil)},
		"operations claim":  {packedFrame(rdmaproto.CodecZstd, inner[:4000])},
		"out of place":      {frame(1, rdmaproto.Op{Kind: rdmaproto.OpCommit}, nil)},
	} {
		if err := receive(messages...); (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func FuzzReceiver(f *testing.F) {
	inner := frame(0, rdmaproto.Op{Kind: rdmaproto.OpBytes}, text()[:500])
	f.Add(frame(0, rdmaproto.Op{Kind: rdmaproto.OpPacked}, []byte{1}), packedFrame(rdmaproto.CodecMinLZ, inner))
	f.Add(inner, packedFrame(rdmaproto.CodecZstd, inner))
	f.Fuzz(func(t *testing.T, first, second []byte) {
		if err := receive(first, second); errors.Is(err, ErrBroken) {
			t.Errorf("bad input passes for a broken link, and would be replayed for ever: %v", err)
		}
	})
}

// sinkFunc is a sink of bytes.
type sinkFunc func([]byte)

func (f sinkFunc) Bytes(p []byte) error { f(p); return nil }
func (sinkFunc) EOF() error             { return nil }

// In postcopy, QEMU may read no more until a request that it has made on the same lane is answered.
func TestALaneWhoseSinkIsBlockedSendsOnItsNextConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, stop := context.WithTimeout(t.Context(), time.Minute)
		defer stop()
		answered, arrived := make(chan struct{}), ""
		near := &Lane{Stream: sinkFunc(func([]byte) { close(answered) })}
		far := &Lane{Stream: sinkFunc(func(p []byte) {
			select {
			case <-answered:
				arrived += string(p)
			case <-ctx.Done():
			}
		})}
		p := &path{rate: 1e9}
		var ends [2][2]*conn
		for i := range ends {
			ends[i][0], ends[i][1] = p.connect(ctx)
		}
		for side, l := range []*Lane{near, far} {
			go func() {
				_ = l.Run(ctx, ends[0][side], 0)
				_ = l.Run(ctx, ends[1][side], 0)
			}()
		}
		_ = near.Write(ctx, []byte("devices"))
		synctest.Wait()
		ends[0][0].Abort()
		_ = far.Write(ctx, []byte("a request for a page"))
		if err := near.Drain(ctx); err != nil || arrived != "devices" {
			t.Errorf("the peer has %q: %v", arrived, err)
		}
	})
}
