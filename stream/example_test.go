package stream_test

import (
	"fmt"

	"github.com/qrdma/qrdma-proxy/stream"
)

// This takes the pages of one block out of a stream, and keeps the rest loadable.
func Example() {
	data := []byte("QEVM\x00\x00\x00\x03\x07\x00\x00\x00\x0bpc-q35-10.0" + // header
		"\x01\x00\x00\x00\x02\x03ram\x00\x00\x00\x00\x00\x00\x00\x04" + // start of the RAM section
		"\x00\x00\x00\x00\x00\x00\x30\x04" + // block list
		"\x06pc.ram\x00\x00\x00\x00\x00\x00\x20\x00\x06pc.rom\x00\x00\x00\x00\x00\x00\x10\x00")
	data = stream.AppendPage(data, "pc.ram", 0x1000, make([]byte, 4096))
	data = stream.AppendZero(data, "pc.rom", 0)
	fmt.Println(len(data), "bytes from the source QEMU")

	var parser stream.Parser
	var out []byte
	for encoder := stream.NewEncoder(&parser); ; {
		r, err := parser.Next(data)
		if err != nil {
			break // ErrShort: a proxy would read more here
		}
		data = data[len(r.Raw):]
		isPage := r.Kind == stream.Page || r.Kind == stream.Zero || r.Kind == stream.Delta
		if isPage && parser.Blocks()[r.Block].Name == "pc.ram" {
			fmt.Printf("place the page at %#x directly\n", r.Offset)
			continue
		}
		head, rest := encoder.Keep(r)
		if out = append(append(out, head...), rest...); r.Kind == stream.Opaque {
			out = append(out, data...)
			break
		}
	}
	fmt.Println(len(out), "bytes for the destination QEMU")
	// Output:
	// 4206 bytes from the source QEMU
	// place the page at 0x1000 directly
	// 95 bytes for the destination QEMU
}

func ExampleApplyDelta() {
	page := []byte("the old page")
	err := stream.ApplyDelta(page, []byte("\x04\x03new")) // skip 4 bytes, and replace 3
	fmt.Println(string(page), err)
	// Output: the new page <nil>
}
