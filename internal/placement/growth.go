package placement

import "github.com/qrdma/qrdma-proxy/rdmaproto"

// orders are those of the large chunks, the largest first.
var orders = [...]int{rdmaproto.MaxOrder, 4, 2}

// growth registers a block with holes ahead of a dense stream, in large chunks.
//
// Pinning allocates, so to run ahead may fill holes. Data earns credit for that, and holes use
// it up. So for each eight bytes of data, about one of holes is pinned at most.
type growth struct {
	front  uint64 // behind the furthest page of the first pass
	grown  uint64 // behind the last large chunk
	credit int64
}

// see takes a run of pages of the first pass.
func (g *growth) see(offset, length, most uint64) {
	// A channel that leads seems to skip holes, which the others then fill. The debt lets that cancel out.
	const maxDebt = 8 << 20
	advance := max(g.front, offset+length) - g.front
	g.front += advance
	g.credit = max(-maxDebt, min(g.credit+int64(length+length/8)-int64(advance), int64(most)))
}

// next returns another chunk that the credit covers, if there is one. It lies beyond all pages so far.
func (g *growth) next(chunkSize uint64) (index, order int, found bool) {
	const inParallel = 8
	smallest := chunkSize << orders[len(orders)-1]
	start := max(g.grown, (g.front+smallest-1)/smallest*smallest)
	for _, order := range orders {
		size := chunkSize << order
		suits := size == smallest || start%size == 0 && int64(size*inParallel) <= g.credit
		if !suits {
			continue
		}
		if int64(start+size-g.front) > g.credit {
			break
		}
		g.grown = start + size
		return int(start / size), order, true
	}
	return 0, 0, false
}
