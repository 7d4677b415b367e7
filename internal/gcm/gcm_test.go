//go:build cgo && amd64

package gcm

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"os"
	"testing"
)

func eachVariant(t *testing.T, test func(*testing.T, Library)) {
	libraries := usable()
	if len(libraries) == 0 && os.Getenv("CI") == "" {
		t.Skip("intel-ipsec-mb is missing; `make test` links it in")
	} else if len(libraries) == 0 {
		t.Fatal(Fastest().Why)
	}
	for _, library := range append(libraries, Go) {
		t.Run(library.Name, func(t *testing.T) { test(t, library) })
	}
}

func TestEveryLibraryGivesGosBytes(t *testing.T) {
	eachVariant(t, func(t *testing.T, library Library) {
		noise := rand.NewChaCha8([32]byte{})
		random, data := rand.New(noise), make([]byte, 300<<10)
		_, _ = noise.Read(data)
		for round := range 1000 {
			key, nonce := (*[KeySize]byte)(data[round:]), (*Nonce)(data[2*round:])
			ours, gos := library.New(key), newGoKey(key).(*goKey).aead
			var pieces [][]byte
			for range random.IntN(6) {
				size := random.IntN([]int{2, 40, 5000, 200 << 10}[random.IntN(4)])
				pieces = append(pieces, data[random.IntN(1000):][:size])
			}
			plain := bytes.Join(pieces, nil)
			record := ours.Seal([]byte("head"), nonce, pieces)
			if !bytes.Equal(record, gos.Seal([]byte("head"), nonce[:], plain, nil)) {
				t.Fatalf("round %d: the records differ", round)
			}
			record = record[len("head"):]
			for _, dst := range [][]byte{nil, record[:0]} {
				if got, err := ours.Open(dst, nonce, record); err != nil || !bytes.Equal(got, plain) {
					t.Fatalf("round %d: the record does not open: %v", round, err)
				}
			}
			want := gos.Seal(gos.Seal(nil, zeroNonce[:], nil, data[round:][:512]), zeroNonce[:], nil, data[round+512:][:512])
			if !bytes.Equal(ours.Tags(nil, data[round:][:1024], 512), want) {
				t.Fatalf("round %d: the tags differ", round)
			}
		}
	})
}

func TestNoChangedRecordOpens(t *testing.T) {
	eachVariant(t, func(t *testing.T, library Library) {
		key, nonce := library.New(&[KeySize]byte{1}), &Nonce{2}
		record := key.Seal(nil, nonce, [][]byte{make([]byte, 300)})
		refused := func(what string, nonce *Nonce, record []byte) {
			if plain, err := key.Open(nil, nonce, record); !errors.Is(err, ErrForged) || plain != nil {
				t.Fatalf("a record opens with %s", what)
			}
		}
		for bit := range 8 * len(record) {
			changed := bytes.Clone(record)
			changed[bit/8] ^= 1 << (bit % 8)
			refused("a flipped bit", nonce, changed)
			refused("its end cut off", nonce, record[:bit/8])
		}
		refused("another nonce", &Nonce{3}, record)
	})
}

func TestALibraryThatGivesOtherBytesIsNotUsed(t *testing.T) {
	wrong := Library{New: func(*[KeySize]byte) Key { return newGoKey(&[KeySize]byte{9}) }}
	if agreesWithGo(wrong) || !agreesWithGo(Go) {
		t.Error("the check at the start tells nothing")
	}
}

func BenchmarkLibraries(b *testing.B) {
	data, nonce := make([]byte, 256<<10), new(Nonce)
	for _, library := range append(usable(), Go) {
		key := library.New(new([KeySize]byte))
		record, out := key.Seal(nil, nonce, [][]byte{data}), make([]byte, 0, len(data)+TagSize)
		for name, work := range map[string]func(){
			"seal":   func() { key.Seal(out, nonce, [][]byte{data}) },
			"open":   func() { _, _ = key.Open(out, nonce, record) },
			"digest": func() { key.Tags(out, data, 512) },
		} {
			b.Run(library.Name+"/"+name, func(b *testing.B) {
				b.SetBytes(int64(len(data)))
				for b.Loop() {
					work()
				}
			})
		}
	}
}
