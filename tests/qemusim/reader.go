package qemusim

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
)

// maxField bounds what a garbled length can make the loader allocate.
const maxField = 1 << 20

// refusal is the panic by which the loader gives up, so that it can read straight
// down. catch turns it into an error.
type refusal struct{ error }

func refuse(format string, args ...any) { panic(refusal{fmt.Errorf(format, args...)}) }

func catch(load func()) (err error) {
	defer func() {
		cause := recover()
		if r, ok := cause.(refusal); ok {
			err = r.error
		} else if cause != nil {
			panic(cause)
		}
	}()
	load()
	return nil
}

// reader reads big-endian fields, and keeps what it has read.
type reader struct {
	*bufio.Reader
	kept []byte
}

func newReader(from io.Reader) *reader { return &reader{Reader: bufio.NewReaderSize(from, 512)} }

// fill reads into p, and keeps nothing.
func (r *reader) fill(p []byte) {
	if _, err := io.ReadFull(r, p); err != nil {
		refuse("read: %w", err)
	}
}

func (r *reader) bytes(n int) []byte {
	if n < 0 || n > maxField {
		refuse("a field has %d bytes", n)
	}
	r.kept = append(r.kept, make([]byte, n)...)
	field := r.kept[len(r.kept)-n:]
	r.fill(field)
	return field
}

func (r *reader) number(size int) (n int) {
	for _, b := range r.bytes(size) {
		n = n<<8 | int(b)
	}
	return n
}

func (r *reader) u8() int      { return r.number(1) }
func (r *reader) u16() int     { return r.number(2) }
func (r *reader) u32() int     { return r.number(4) }
func (r *reader) u64() int     { return r.number(8) }
func (r *reader) name() string { return string(r.bytes(r.u8())) }
func (r *reader) blob() []byte { return r.bytes(r.u32()) }

func (r *reader) padded(size int) string {
	text, _, _ := bytes.Cut(r.bytes(size), []byte{0})
	return string(text)
}

func (r *reader) expect(want string) {
	if got := r.bytes(len(want)); string(got) != want {
		refuse("got %q, want %q", got, want)
	}
}

func (r *reader) next(want byte) bool {
	b, _ := r.Peek(1)
	return len(b) == 1 && b[0] == want
}
