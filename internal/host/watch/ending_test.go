package watch_test

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/host/watch"
)

func marker(length int) []byte {
	return append(binary.BigEndian.AppendUint32([]byte("\x7e\x00\x00\x00\x28\x00\x06"), uint32(length)), '{')
}

// The devices are full of forged markers, some of which reach over the true one.
func TestAnEndingOnlyDelaysBytesAndFindsTheTrueMarker(t *testing.T) {
	const footer, description = 5, 3000
	for seed := range uint64(500) {
		random := rand.New(rand.NewPCG(seed, 0))
		var devices []byte
		for range random.IntN(6) {
			forged := marker(random.IntN(5000))
			devices = slices.Concat(devices, make([]byte, random.IntN(900)), forged[:1+random.IntN(len(forged))], forged)
		}
		stream := slices.Concat(devices, marker(description), bytes.Repeat([]byte{' '}, description-1))
		ending := watch.Ending{Withhold: seed%2 == 0}
		var out []byte
		confirmed := 0
		for data := range slices.Chunk(stream, 1+random.IntN(1<<random.IntN(12))) {
			pass, last := ending.Next(data)
			if out = slices.Concat(out, pass, last); len(last) > 0 {
				confirmed = len(out)
			}
		}
		want := len(devices) + len(marker(0))
		if ending.Withhold {
			want = len(devices) + footer
		}
		if confirmed != want || ending.Withhold && len(out) != want || ending.Description != description {
			t.Fatalf("seed %d: %d bytes were confirmed and %d passed on, where the devices end at %d", seed, confirmed, len(out), want)
		}
		if !bytes.Equal(append(out, ending.Rest()...), stream) {
			t.Fatalf("seed %d: the stream has changed", seed)
		}
	}
}

func TestAnEndingWithholdsTheLastByteOfAStreamWithoutADescription(t *testing.T) {
	stream, ending := []byte("the last device\x7e\x00\x00\x00\x28\x00"), watch.Ending{Withhold: true}
	if pass, last := ending.Next(stream); len(pass) == len(stream) || last != nil || ending.Description != 0 {
		t.Errorf("it passes on %q and %q", pass, last)
	}
}
