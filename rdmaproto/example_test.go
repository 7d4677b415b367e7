package rdmaproto_test

import (
	"bytes"
	"fmt"
	"log"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// A destination reads a greeting, and sees whether the source speaks its version.
func Example() {
	var connection bytes.Buffer
	if err := rdmaproto.WriteGreeting(&connection, rdmaproto.Hello{Offer: rdmaproto.NewOffer(), Host: "hosta"}); err != nil {
		log.Fatal(err)
	}

	hello, err := rdmaproto.ReadGreeting[rdmaproto.Hello](&connection)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(hello.Host, hello.Offer == rdmaproto.NewOffer())
	// Output: hosta true
}

// A batch clears 1 MiB of the first block, and passes four bytes on to QEMU.
func ExampleFrame() {
	sent := rdmaproto.Frame{Seq: 1, Ops: []rdmaproto.Op{
		{Kind: rdmaproto.OpZero, Block: 0, Offset: 0x200000, Length: 1 << 20},
		{Kind: rdmaproto.OpBytes, Length: 4},
	}}
	message := append(sent.AppendHeader(nil), "QEVM"...)

	var frame rdmaproto.Frame
	if err := frame.Decode(message); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%d bytes hold batch %d, with %d operations and the payload %q\n", len(message), frame.Seq, len(frame.Ops), frame.Payload)
	// Output: 60 bytes hold batch 1, with 2 operations and the payload "QEVM"
}
