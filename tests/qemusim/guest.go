package qemusim

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"sync"
)

// noise is what page content is cut from, which is much cheaper than drawing it.
var noise = sync.OnceValue(func() []byte {
	b := make([]byte, 1<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
})

// page is one page of the guest. Its data is replaced, and never changed.
type page struct {
	block, offset int
	data          []byte    // nil if it is zero
	sent          []byte    // the version that the destination has, unless that is zero
	former        [2][]byte // the two versions of data before this one
	dirty, used   bool
}

func (g *generator) noise(n int) []byte {
	at := g.rand.IntN(len(noise()) - n)
	return noise()[at : at+n : at+n]
}

func (g *generator) chance(percent int) bool { return g.rand.IntN(100) < percent }

func (g *generator) boot() {
	for block, b := range g.Blocks {
		for i := range b.Pages {
			g.pages = append(g.pages, page{block: block, offset: i * g.PageSize})
		}
	}
	g.write(100 - g.Free)
}

// write has the guest write to a share of its pages, in runs as real guests do.
func (g *generator) write(percent int) {
	for rest := g.pages; len(rest) > 0; {
		run := rest[:min(len(rest), pick(g.rand, 1, 1, 2, 5, 20))]
		if rest = rest[len(run):]; !g.chance(percent) {
			continue
		}
		zero := g.chance(g.Zero)
		for i := range run {
			p := &run[i]
			old := p.data
			switch {
			case zero:
				p.data = nil
			case g.Lifelike:
				p.data = g.evolve(p)
			case g.XBZRLE && p.data != nil && g.chance(70):
				p.data = g.touch(p.data)
			default:
				p.data = g.noise(g.PageSize)
			}
			p.dirty, p.used = true, true
			if old != nil {
				p.former = [2][]byte{old, p.former[0]}
			}
		}
	}
}

// evolve returns a page's next version, as a real guest might make it.
func (g *generator) evolve(p *page) []byte {
	switch former := p.former[g.rand.IntN(2)]; {
	case former != nil && (p.data == nil || g.chance(30)):
		return g.touch(former)
	case p.data != nil && g.chance(80):
		return g.touch(p.data)
	case g.chance(30):
		return g.noise(g.PageSize)
	}
	return bytes.Repeat(g.noise(16), g.PageSize/16)
}

// touch returns a copy of a page with a few stretches changed, or none.
func (g *generator) touch(old []byte) []byte {
	data := bytes.Clone(old)
	for range g.rand.IntN(4) {
		copy(data[g.rand.IntN(len(data)):], g.noise(1+g.rand.IntN(200)))
	}
	return data
}

func (g *generator) memory() [][]byte {
	memory := g.NewMemory()
	for _, p := range g.pages {
		if !g.ignores(p.block) {
			copy(memory[p.block][p.offset:], p.data)
		}
	}
	return memory
}

func (g *generator) unusedPages() map[[2]int]bool {
	unused := map[[2]int]bool{}
	for _, p := range g.pages {
		if !p.used {
			unused[[2]int{p.block, p.offset}] = true
		}
	}
	return unused
}

func (g *generator) ignores(block int) bool {
	return g.Obstacle == IgnoreShared && g.Blocks[block].Shared
}

// EncodeDelta returns the XBZRLE delta that turns one version of a page into
// another. Pages must be smaller than 16 KiB.
func EncodeDelta(from, to []byte) (delta []byte) {
	const stride = 64
	for at := 0; ; {
		start := at
		for start+stride <= len(to) && bytes.Equal(from[start:start+stride], to[start:start+stride]) {
			start += stride
		}
		for start < len(to) && from[start] == to[start] {
			start++
		}
		if start == len(to) {
			return delta
		}
		end := start
		for end < len(to) && from[end] != to[end] {
			end++
		}
		delta = binary.AppendUvarint(binary.AppendUvarint(delta, uint64(start-at)), uint64(end-start))
		delta, at = append(delta, to[start:end]...), end
	}
}
