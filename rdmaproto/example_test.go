package rdmaproto_test

import (
	"bytes"
	"fmt"
	"log"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// A destination reads the greeting of a later release, and finds what both can speak.
func Example() {
	var connection bytes.Buffer
	later := rdmaproto.Offer{MinVersion: 1, MaxVersion: 3, Features: []string{"resume", "teleport"}}
	if err := rdmaproto.WriteGreeting(&connection, rdmaproto.Hello{Offer: later, Host: "hosta"}); err != nil {
		log.Fatal(err)
	}

	hello, err := rdmaproto.ReadGreeting[rdmaproto.Hello](&connection)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(rdmaproto.NewOffer().Agree(hello.Offer))
	// Output: 1 [resume] <nil>
}

// A batch clears 1 MiB of the first block, and passes four bytes on to QEMU.
func ExampleFrame() {
	sent := rdmaproto.Frame{Seq: 1, Sync: true, Ops: []rdmaproto.Op{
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
