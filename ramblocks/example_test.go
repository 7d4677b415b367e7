package ramblocks_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/qrdma/qrdma-proxy/ramblocks"
	"github.com/qrdma/qrdma-proxy/stream"
)

// This process plays the destination QEMU, with two NUMA nodes of equal size and a
// private firmware block.
func ExampleProbe() {
	var qemu fakeQEMU
	defer qemu.exit()
	qemu.addShared("node0", 16<<20)
	node1 := qemu.addShared("node1", 16<<20)
	qemu.addPrivate("pc.bios", 256<<10)

	// A stream.Parser gives the block list, and the page size.
	blocks := []stream.Block{{Name: "node0", Size: 16 << 20}, {Name: "node1", Size: 16 << 20}, {Name: "pc.bios", Size: 256 << 10}}
	results, err := ramblocks.Probe(context.Background(), ramblocks.Request{
		PID: os.Getpid(), QEMU: &qemu, Blocks: blocks, PageSize: 4096,
	})
	if err != nil {
		log.Fatal(err)
	}
	for i, r := range results {
		if r.Block == nil {
			fmt.Printf("%s is left to QEMU: %s\n", blocks[i].Name, r.Reason)
			continue
		}
		defer r.Block.Close()
		copy(r.Block.Memory[4096:], "a page of "+blocks[i].Name)
	}
	fmt.Printf("QEMU sees %q\n", node1[4096:][:15])
	// Output:
	// pc.bios is left to QEMU: it is not shared memory
	// QEMU sees "a page of node1"
}
