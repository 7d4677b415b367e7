package bench

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/gcm"
	"github.com/qrdma/qrdma-proxy/internal/shrink"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// printStages times each stage of shrinking on one core, with the pages of a real guest.
func printStages(b *testing.B) {
	const batchSize, pageSize = 512 << 10, 4096
	g := guest{size: gib, work: "redis"}
	vm := g.boot(b, link{})
	vm.Do("stop", nil)
	var pages []byte
	for memory, page, at := openRAM(b, vm), make([]byte, pageSize), 0; at < g.size; at += pageSize {
		_, err := memory.ReadAt(page, int64(at))
		lab.Check(b, err)
		if bytes.Count(page, []byte{0}) < pageSize {
			pages = append(pages, page...)
		}
	}
	batches := slices.Collect(slices.Chunk(pages, batchSize))
	worker, err := shrink.NewPool().Take(b.Context())
	lab.Check(b, err)

	fmt.Printf("\n| Stage, on %d MiB | GiB/s a core | Bytes out, over bytes in |\n| --- | --- | --- |\n", len(pages)/mib)
	stage := func(name string, work func(i int) (out int)) {
		var speeds []float64
		var out int
		for range *rounds {
			out = 0
			took := shrink.CPUTime(func() {
				for i := range batches {
					out += work(i)
				}
			})
			speeds = append(speeds, float64(len(pages))/gib/took.Seconds())
		}
		fmt.Printf("| %s | %v | %.2f |\n", name, spreadOf(speeds), float64(out)/float64(len(pages)))
	}
	for i, name := range []string{"fast", "strong"} {
		codec, packed, into := rdmaproto.CodecMinLZ+rdmaproto.Codec(i), make([][]byte, len(batches)), make([]byte, batchSize+64)
		stage("compress, "+name, func(i int) int {
			packed[i] = append(packed[i][:0], worker.Pack(codec, nil, batches[i:i+1])...)
			return len(packed[i])
		})
		stage("decompress, "+name, func(i int) int {
			lab.Check(b, shrink.Unpack(codec, into[:len(batches[i])], packed[i]))
			return len(batches[i])
		})
	}
	table, err := shrink.NewTable(gib, pageSize, []uint64{gib})
	lab.Check(b, err)
	defer table.Close()
	stage("digest", func(i int) int {
		for at := 0; at < len(batches[i]); at += pageSize {
			worker.Changed(table, 1, 0, uint64(i*batchSize+at), batches[i][at:at+pageSize])
		}
		return len(batches[i])
	})
	noise := make([]byte, batchSize)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise)
	record := make([]byte, 0, batchSize+gcm.TagSize)
	for _, library := range []gcm.Library{gcm.Fastest(), gcm.Go} {
		key := library.New(new([gcm.KeySize]byte))
		stage("encrypt, by "+library.Name, func(i int) int { return len(key.Seal(record, new(gcm.Nonce), batches[i:i+1])) })
	}
	stage("find that noise does not compress", func(i int) int {
		if shrink.Promising([][]byte{noise}) {
			b.Fatal("noise looks as if it would compress")
		}
		return len(batches[i])
	})
}
