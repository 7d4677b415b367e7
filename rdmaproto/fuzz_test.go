package rdmaproto_test

import (
	"bytes"
	"encoding/json"
	"reflect"
	"slices"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/ram"
	"github.com/qrdma/qrdma-proxy/ramblocks"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/stream"
	"github.com/qrdma/qrdma-proxy/tests/allocs"
)

// FuzzFrame also applies the frame to a block, with the checks that the destination makes.
func FuzzFrame(f *testing.F) {
	f.Add(goldenFrame)
	f.Add((&rdmaproto.Frame{Ack: 1}).AppendHeader(nil))
	f.Add((&rdmaproto.Frame{Ops: []rdmaproto.Op{{Kind: rdmaproto.OpZero, Length: 2048, Offset: 1<<64 - 1024}}}).AppendHeader(nil))
	f.Add(append((&rdmaproto.Frame{Ops: []rdmaproto.Op{{Kind: rdmaproto.OpStaged, Length: 1024, Offset: 3072}}}).AppendHeader(nil), make([]byte, 1024)...))
	f.Add(unhex("0000ffff 00000000 0000000000000000 0000000000000000"))

	f.Fuzz(func(t *testing.T, message []byte) {
		var frame, again rdmaproto.Frame
		var err error
		allocs.Bound(t, len(message), func() {
			frame = rdmaproto.Frame{}
			err = frame.Decode(message)
		})
		if err != nil {
			return
		}
		if err := again.Decode(append(frame.AppendHeader(nil), frame.Payload...)); err != nil || !reflect.DeepEqual(again, frame) {
			t.Fatalf("%+v comes back as %+v, %v", frame, again, err)
		}

		const pageSize, size = 1024, 4096
		margin := bytes.Repeat([]byte{0xa5}, pageSize)
		memory := slices.Concat(margin, make([]byte, size), margin)
		found := ram.Mapped(&ramblocks.Block{Memory: memory[pageSize:][:size]}, nil, false)
		_ = new(ram.Writer).Apply(&frame, []*ram.Store{ram.NewStore(found, stream.Block{Size: size}, pageSize, true)})
		payload := frame.Payload
		for _, op := range frame.Ops {
			payload = payload[op.PayloadSize():]
		}
		if len(payload) > 0 || !bytes.HasPrefix(memory, margin) || !bytes.HasSuffix(memory, margin) {
			t.Fatalf("%+v leaves payload over, or writes outside the block", frame.Ops)
		}
	})
}

// FuzzMessages gives its input to each decoder that is not the frame's.
func FuzzMessages(f *testing.F) {
	for _, m := range goldenMessages {
		f.Add(prefixed(`{"type":"x","id":1,"body":` + m.json + `}`))
	}
	f.Add(greeting(goldenHello))
	f.Add(greeting(goldenWelcome))
	f.Add(goldenJoin)
	f.Add([]byte("QRDM\x00\x04\x00\x00{"))
	f.Add([]byte("\x00\x10\x00\x00{"))

	f.Fuzz(func(t *testing.T, data []byte) {
		var e rdmaproto.Envelope
		var size int
		allocs.Bound(t, len(data), func() {
			_, _ = rdmaproto.ReadGreeting[rdmaproto.Hello](bytes.NewReader(data))
			_, _ = rdmaproto.ReadGreeting[rdmaproto.Welcome](bytes.NewReader(data))
			e, size, _ = rdmaproto.CutEnvelope(data)
		})
		if size < 0 || size > len(data) {
			t.Fatalf("an envelope takes %d of %d bytes", size, len(data))
		}
		for _, m := range goldenMessages {
			allocs.Bound(t, len(data), func() { _ = json.Unmarshal(e.Body, reflect.New(reflect.TypeOf(m.value)).Interface()) })
		}
		if join, err := rdmaproto.ParseJoin(data); err == nil && join.SignedBy(secret) != bytes.HasPrefix(data, join.Sign(secret)) {
			t.Fatalf("%x is judged wrongly", data)
		}
	})
}
