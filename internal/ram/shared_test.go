package ram

import (
	"bytes"
	"math/rand/v2"
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/ramblocks"
)

const pageSize = 4096

// reusedFile maps a file in which the listed pages hold old content.
func reusedFile(t *testing.T, pages int, old []int) (*Shared, *os.File) {
	t.Helper()
	fd, err := unix.MemfdCreate("ram", unix.MFD_CLOEXEC)
	check(t, err)
	file := os.NewFile(uintptr(fd), "ram")
	t.Cleanup(func() { _ = file.Close() })
	check(t, file.Truncate(int64(pages*pageSize)))
	mem, err := unix.Mmap(fd, 0, pages*pageSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	check(t, err)
	t.Cleanup(func() { _ = unix.Munmap(mem) })
	_ = unix.Madvise(mem, unix.MADV_NOHUGEPAGE)
	var extents []ramblocks.Extent
	for _, n := range old {
		mem[n*pageSize+7] = 0xee
		extents = append(extents, ramblocks.Extent{Offset: uint64(n * pageSize), Length: pageSize})
	}
	return NewShared(&ramblocks.Block{Memory: mem, Extents: extents}, pageSize), file
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestMemoryEndsAsAFreshOneWouldAndKeepsItsHoles(t *testing.T) {
	const pages = 200
	for seed := range uint64(50) {
		random := rand.New(rand.NewPCG(seed, 0))
		old := random.Perm(pages)[:pages/3]
		m, file := reusedFile(t, pages, old)
		want, allocated := make([]byte, pages*pageSize), slices.Clone(old)
		for range 60 {
			first := random.IntN(pages)
			offset, length := uint64(first*pageSize), uint64(min(1+random.IntN(70), pages-first)*pageSize)
			switch random.IntN(3) {
			case 0:
				page := bytes.Repeat([]byte{byte(1 + random.IntN(255))}, pageSize)
				_, err := m.Write(offset, page)
				check(t, err)
				copy(want[offset:], page)
				allocated = append(allocated, first)
			case 1:
				check(t, m.Patch(offset, []byte{3, 1, 0x55}))
				want[offset+3], allocated = 0x55, append(allocated, first)
			default:
				check(t, m.Zero(offset, length))
				clear(want[offset:][:length])
			}
		}
		check(t, m.Seal())

		var stat unix.Stat_t
		check(t, unix.Fstat(int(file.Fd()), &stat))
		slices.Sort(allocated)
		if got, want := int(stat.Blocks)*512/pageSize, len(slices.Compact(allocated)); got != want {
			t.Errorf("seed %d: %d pages are allocated, not %d", seed, got, want)
		}
		if !bytes.Equal(m.Memory, want) {
			t.Errorf("seed %d: the memory differs from the model", seed)
		}
	}
}

func TestSurveyLeavesOldContentForTheSweep(t *testing.T) {
	const pages = 40_000 // the front must be far ahead of what is surveyed
	m, _ := reusedFile(t, pages, []int{1, 2})
	clear(m.page(2))
	check(t, m.Zero((pages-1)*pageSize, pageSize))
	m.Survey(t.Context())
	var left []uint64
	m.stale.each(0, pages, func(n uint64) { left = append(left, n) })
	if !slices.Equal(left, []uint64{1}) || isZero(m.page(1)) {
		t.Errorf("the survey has left pages %v, and must not store", left)
	}
	if check(t, m.Seal()); !isZero(m.page(1)) {
		t.Error("old content shows through")
	}
}

func TestRangeTakesOnlyWholePagesOfTheBlock(t *testing.T) {
	m, _ := reusedFile(t, 4, nil)
	for _, r := range [][2]uint64{{1, pageSize}, {0, 1}, {4 * pageSize, pageSize}, {pageSize, 4 * pageSize}, {1<<64 - pageSize, 2 * pageSize}} {
		if _, err := m.Landed(r[0], r[1]); err == nil {
			t.Errorf("%d bytes at %#x were taken", r[1], r[0])
		}
	}
}
