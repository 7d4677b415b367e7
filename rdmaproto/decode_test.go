package rdmaproto_test

import (
	"bytes"
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

func wantError(t *testing.T, err error, reason string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), reason) {
		t.Errorf("got %v, want %q", err, reason)
	}
}

func TestBadGreetings(t *testing.T) {
	read := func(wire []byte) error {
		_, err := rdmaproto.ReadGreeting[rdmaproto.Hello](bytes.NewReader(wire))
		return err
	}
	if err := read([]byte("SSH-2.0")); !errors.Is(err, rdmaproto.ErrNotProxy) {
		t.Errorf("another protocol gives %v", err)
	}
	wantError(t, read(greeting("[")), "malformed")
	wantError(t, read([]byte("QRDM\x00\x04\x00\x01")), "exceeds the limit of 262144")
	largest := greeting("{}" + strings.Repeat(" ", 256<<10-2))
	if err := read(largest); err != nil {
		t.Errorf("the largest greeting gives %v", err)
	}
	for _, n := range []int{2, 6, 8, 9, 10, len(largest) - 1} {
		if err := read(largest[:n]); !errors.Is(err, io.ErrUnexpectedEOF) {
			t.Errorf("%d bytes give %v", n, err)
		}
	}
}

func TestEnvelopeSizes(t *testing.T) {
	wire := prefixed(`{"id":1}`)
	for n := range len(wire) {
		if _, size, err := rdmaproto.CutEnvelope(wire[:n]); size != 0 || err != nil {
			t.Errorf("%d bytes give a size of %d, and %v", n, size, err)
		}
	}
	if _, size, err := rdmaproto.CutEnvelope(prefixed("{}" + strings.Repeat(" ", 1<<20-2))); size != 4+1<<20 {
		t.Errorf("the largest envelope gives %v", err)
	}
	_, _, err := rdmaproto.CutEnvelope([]byte("\x00\x10\x00\x01"))
	wantError(t, err, "exceeds the limit of 1048576")
	_, err = rdmaproto.Envelope{Type: strings.Repeat("x", 1<<20)}.Append(nil)
	wantError(t, err, "exceeds the limit of 1048576")
	_, _, err = rdmaproto.CutEnvelope(prefixed(`{"id":"one"}`))
	wantError(t, err, "malformed")
}

func TestNoChangedJoinIsTaken(t *testing.T) {
	for bit := range 8 * len(goldenJoin) {
		wire := bytes.Clone(goldenJoin)
		wire[bit/8] ^= 1 << (bit % 8)
		if join, err := rdmaproto.ParseJoin(wire); err == nil && join.SignedBy(secret) {
			t.Errorf("bit %d does not count", bit)
		}
		if _, err := rdmaproto.ParseJoin(goldenJoin[:bit/8]); !errors.Is(err, rdmaproto.ErrNotProxy) {
			t.Errorf("%d bytes give %v", bit/8, err)
		}
	}
	if join, _ := rdmaproto.ParseJoin(goldenJoin); join.SignedBy(secret[1:]) {
		t.Error("another secret passes")
	}
}

func TestBadFrames(t *testing.T) {
	var frame rdmaproto.Frame
	for n := range len(goldenFrame) {
		if frame.Decode(goldenFrame[:n]) == nil {
			t.Errorf("%d bytes pass", n)
		}
	}
	wantError(t, frame.Decode(append(bytes.Clone(goldenFrame), 0)), "claim 6")
	for reason, op := range map[string]rdmaproto.Op{
		"kind 0":            {},
		"kind 14":           {Kind: 14},
		"length 1073741825": {Kind: rdmaproto.OpZero, Length: 1<<30 + 1},
		// Four of these add up to 0 in 32 bits.
		"claim 4294967296": {Kind: rdmaproto.OpStaged, Length: 1 << 30},
	} {
		wantError(t, frame.Decode((&rdmaproto.Frame{Ops: []rdmaproto.Op{op, op, op, op}}).AppendHeader(nil)), reason)
	}
}

func TestAReusedFrameAllocatesNothing(t *testing.T) {
	var frame rdmaproto.Frame
	var header []byte
	if n := testing.AllocsPerRun(10, func() {
		if err := frame.Decode(goldenFrame); err != nil {
			t.Fatal(err)
		}
		header = frame.AppendHeader(header[:0])
	}); n != 0 {
		t.Errorf("%v allocations for a frame", n)
	}
}
