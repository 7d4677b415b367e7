package ram

import (
	"bytes"
	"context"
	"fmt"
	"runtime"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/qrdma/qrdma-proxy/internal/ram/fault"
	"github.com/qrdma/qrdma-proxy/stream"
)

// scratch holds the pages of one word of a bitmap.
type scratch [64 * MaxPageSize]byte

var (
	zeros        scratch
	spareScratch = sync.Pool{New: func() any { return new(scratch) }}
)

// Store is a block that is placed directly. A hole in it stays one unless data comes for it.
// Reading a hole would allocate it, so a page is looked at only if it may hold something.
type Store struct {
	medium   Medium
	block    stream.Block
	pageSize uint64
	// solid means that postcopy may follow. QEMU would wait for ever on a hole under a page
	// that the source has sent, so zero pages must exist too.
	solid  bool
	filled bitmap // the pages that may hold something other than zeros
}

// NewStore takes over what was found for a block.
func NewStore(found Found, block stream.Block, pageSize int, postcopy bool) *Store {
	s := &Store{medium: found.Medium, block: block, pageSize: uint64(pageSize), solid: postcopy}
	pages := block.Size / s.pageSize
	s.filled = make(bitmap, (pages+63)/64)
	for _, e := range found.Extents {
		s.filled.set(e.Offset/s.pageSize, min((e.Offset+e.Length+s.pageSize-1)/s.pageSize, pages))
	}
	return s
}

// Sweep clears what another process has left in the block, since the stream may skip pages.
// It comes before the first page, so that no seal has to walk the block.
func (s *Store) Sweep(ctx context.Context) error {
	const step = 1 << 14 // pages
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(runtime.GOMAXPROCS(0))
	for first, pages := uint64(0), s.block.Size/s.pageSize; first < pages; first += step {
		group.Go(func() error {
			if ctx.Err() != nil {
				return context.Cause(ctx)
			}
			return s.guard(func() error { return s.clear(first, min(first+step, pages)) })
		})
	}
	return group.Wait()
}

// Settle fails if the memory no longer holds what was stored.
func (s *Store) Settle() error { return s.guard(s.medium.Settle) }

// Close ends all access to the memory. It may be repeated.
func (s *Store) Close() { s.medium.Close() }

// guard turns a fault into an error, and names the block.
func (s *Store) guard(access func() error) error {
	if err := fault.Guard(access); err != nil {
		return fmt.Errorf("block %q: %w", s.block.Name, err)
	}
	return nil
}

// check refuses a range that is not whole units of the block: its pages, or their parts.
func (s *Store) check(offset, length, unit uint64) error {
	if offset > s.block.Size || length > s.block.Size-offset || (offset|length)%unit != 0 {
		return fmt.Errorf("block %q: %d bytes at %#x are not whole pages of it, or parts of such", s.block.Name, length, offset)
	}
	return nil
}

func (s *Store) landed(offset, length uint64) {
	s.filled.set(offset/s.pageSize, (offset+length+s.pageSize-1)/s.pageSize)
	s.medium.Landed(offset, length)
}

func (s *Store) write(pieces []Piece) error {
	if err := s.medium.Write(pieces); err != nil {
		return err
	}
	for _, p := range pieces {
		s.landed(p.Offset, uint64(len(p.Data)))
	}
	return nil
}

func (s *Store) zero(offset, length uint64) error {
	err := s.clear(offset/s.pageSize, (offset+length)/s.pageSize)
	if err != nil || !s.solid {
		return err
	}
	return s.medium.Touch(offset, length)
}

// clear stores zeros where there are none yet. Punching a hole would detach a pinned page.
func (s *Store) clear(first, end uint64) error {
	for {
		start, stop := s.filled.nextRun(first, end)
		if start == stop {
			return nil
		}
		var dirty []Piece
		err := s.read(start*s.pageSize, (stop-start)*s.pageSize, func(offset uint64, page []byte) {
			if blank := zeros[:len(page)]; !bytes.Equal(page, blank) {
				dirty = append(dirty, Piece{offset, blank})
			}
		})
		if err == nil && dirty != nil {
			err = s.medium.Write(dirty)
		}
		if err != nil {
			return err
		}
		s.filled.unset(start, stop)
		first = stop
	}
}

// read shows visit a copy of each page in a range.
func (s *Store) read(offset, length uint64, visit func(offset uint64, page []byte)) error {
	buffer := spareScratch.Get().(*scratch)
	defer spareScratch.Put(buffer)
	for end := offset + length; offset < end; {
		pages := buffer[:min(end-offset, uint64(len(buffer)))]
		if err := s.medium.Read(offset, pages); err != nil {
			return err
		}
		for ; len(pages) > 0; pages, offset = pages[s.pageSize:], offset+s.pageSize {
			visit(offset, pages[:s.pageSize])
		}
	}
	return nil
}

// patch applies an XBZRLE delta to one page.
func (s *Store) patch(offset uint64, delta []byte) error {
	buffer := spareScratch.Get().(*scratch)
	defer spareScratch.Put(buffer)
	page := buffer[:s.pageSize]
	if err := s.medium.Read(offset, page); err != nil {
		return err
	}
	if err := stream.ApplyDelta(page, delta); err != nil {
		return err
	}
	return s.write([]Piece{{offset, page}})
}
