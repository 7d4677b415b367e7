package fabric

import (
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"testing"
)

var (
	secret  = bytes.Repeat([]byte{7}, 32)
	message = []byte("a page of the guest")
)

func newEnds() (dialling, accepting *Records) {
	return NewRecords(secret, "512 3", true), NewRecords(secret, "512 3", false)
}

// specified is the record that rdmaproto's documentation describes, made without this package.
func specified(t *testing.T, name string, number uint64) []byte {
	key, err1 := hkdf.Expand(sha256.New, secret, name, 32)
	block, err2 := aes.NewCipher(key)
	aead, err3 := cipher.NewGCM(block)
	if err := errors.Join(err1, err2, err3); err != nil {
		t.Fatal(err)
	}
	return aead.Seal(nil, binary.BigEndian.AppendUint64(make([]byte, 4), number), message, nil)
}

func TestBothEndsChangeTheKeyOnceItsLifeIsOver(t *testing.T) {
	size := uint64(len(message) + RecordOverhead)
	for name, c := range map[string]struct {
		left uint64 // of the key's life, after the first record
		keys []string
	}{
		"a record ends with the life":      {size, []string{"0", "0", "2", "2"}},
		"a record runs past its end":       {1, []string{"0", "0", "2", "2"}},
		"a record ends a byte ahead of it": {size + 1, []string{"0", "0", "0", "3", "3"}},
	} {
		t.Run(name, func(t *testing.T) {
			from, to := newEnds()
			for number, first := range c.keys {
				record := from.Seal(nil, [][]byte{message[:5], message[5:]})
				if !bytes.Equal(record, specified(t, "512 3 forth "+first, uint64(number))) {
					t.Errorf("record %d is not under the key that begins with record %s", number, first)
				}
				if opened, err := to.Open(nil, record); err != nil || !bytes.Equal(opened, message) {
					t.Fatalf("record %d opens as %q: %v", number, opened, err)
				}
				if number == 0 {
					from.out.bytes, to.in.bytes = keyLife-c.left, keyLife-c.left
				}
			}
			if !bytes.Equal(to.Seal(nil, [][]byte{message}), specified(t, "512 3 back 0", 0)) {
				t.Error("the way back has not kept its own key and count")
			}
		})
	}
}

func TestARecordUnderAKeyWhoseLifeIsOverDoesNotOpen(t *testing.T) {
	from, to := newEnds()
	if _, err := to.Open(nil, from.Seal(nil, [][]byte{message})); err != nil {
		t.Fatal(err)
	}
	to.in.bytes = keyLife
	if _, err := to.Open(nil, from.Seal(nil, [][]byte{message})); !errors.Is(err, ErrForged) {
		t.Errorf("got %v", err)
	}
}

func TestARecordOpensOnlyInItsOwnPlace(t *testing.T) {
	for name, record := range map[string][]byte{
		"the next one":             specified(t, "512 3 forth 0", 1),
		"one of the way back":      specified(t, "512 3 back 0", 0),
		"one of another lane":      specified(t, "513 3 forth 0", 0),
		"one of another attempt":   specified(t, "512 4 forth 0", 0),
		"one of another migration": NewRecords(make([]byte, 32), "512 3", true).Seal(nil, [][]byte{message}),
		"one that is cut short":    specified(t, "512 3 forth 0", 0)[:RecordOverhead-1],
	} {
		_, to := newEnds()
		if opened, err := to.Open(nil, record); !errors.Is(err, ErrForged) || opened != nil {
			t.Errorf("%s opens as %q: %v", name, opened, err)
		}
	}
}
