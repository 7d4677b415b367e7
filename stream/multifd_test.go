package stream_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/stream"
)

func deviceState(size uint32) []byte {
	return cat(uint32(0x11223344), uint32(1), uint32(0x40), "vfio", make([]byte, 252), uint32(0), size)
}

func changed(header []byte, at int, field any) []byte {
	copy(header[at:], cat(field))
	return header
}

func TestPackets(t *testing.T) {
	for name, c := range map[string]struct {
		header []byte
		want   stream.Packet
	}{
		"pages and zeros":       {packet(0, "rom", []uint64{4096}, []uint64{0}), stream.Packet{Block: 1, Normal: 1, Zero: 1, Payload: 4096}},
		"a full one":            {packet(0, "ram", make([]uint64, 128), nil), stream.Packet{Normal: 128, Payload: 512 << 10}},
		"a sync with pages":     {packet(1, "ram", []uint64{0}, nil), stream.Packet{Sync: true, Normal: 1, Payload: 4096}},
		"a sync without slots":  {changed(packet(1, "", nil, nil), 12, uint32(0)), stream.Packet{Sync: true}},
		"7.2's left-over bytes": {changed(packet(0, "gone", []uint64{1 << 40}, nil), 16, uint32(0)), stream.Packet{}},
		"device state":          {deviceState(1 << 30), stream.Packet{Payload: 1 << 30}},
	} {
		t.Run(name, func(t *testing.T) {
			p := packetParser()
			for n := range len(c.header) {
				if _, err := p.Next(c.header[:n]); !errors.Is(err, stream.ErrShort) {
					t.Fatalf("%d bytes give %v", n, err)
				}
			}
			got, err := p.Next(cat(c.header, "payload"))
			if err != nil || got.Sync != c.want.Sync || got.Block != c.want.Block || got.Normal != c.want.Normal || got.Zero != c.want.Zero || got.Payload != c.want.Payload {
				t.Errorf("got %+v, %v", got, err)
			}
			wantBytes(t, got.Raw, c.header)
		})
	}
}

func TestBadPacketsSayWhy(t *testing.T) {
	for reason, header := range map[string][]byte{
		"magic":         changed(packet(0, "", nil, nil), 0, "QEVM"),
		"version 2":     changed(packet(0, "", nil, nil), 4, uint32(2)),
		"flags 0x80":    packet(0x80, "", nil, nil),
		"flags 0x41":    packet(0x41, "", nil, nil),
		"129 pages":     changed(packet(0, "ram", make([]uint64, 128), nil), 32, uint32(1)),
		"4294967296":    changed(packet(0, "ram", []uint64{0}, nil), 32, uint32(1<<32-1)),
		"unknown block": packet(0, strings.Repeat("x", 256), []uint64{0}, nil),
	} {
		if _, err := packetParser().Next(header); err == nil || !strings.Contains(err.Error(), reason) {
			t.Errorf("got %v, want %q", err, reason)
		}
	}
}

func TestIdentify(t *testing.T) {
	for first, want := range map[string]stream.Channel{
		"QEVM":             stream.ChannelMain,
		"\x11\x22\x33\x44": stream.ChannelMultifd,
		"\x16\x03\x01\x02": stream.ChannelTLS,
		"\x08\x00\x0a\x00": stream.ChannelRecovery,
		"\x08\x00\x09\x00": stream.ChannelRecovery,
		"\x08\x00\x01\x00": stream.ChannelUnknown,
		"GET ":             stream.ChannelUnknown,
	} {
		if got := stream.Identify([4]byte([]byte(first))); got != want {
			t.Errorf("%q is kind %d, want %d", first, got, want)
		}
	}
}
