package ramblocks_test

import (
	"os"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/ramblocks"
)

func allocated(t *testing.T, file *os.File) int64 {
	var stat unix.Stat_t
	check(t, unix.Fstat(int(file.Fd()), &stat))
	return stat.Blocks * 512
}

func covers(extents []ramblocks.Extent, offset uint64) bool {
	return slices.ContainsFunc(extents, func(e ramblocks.Extent) bool { return offset >= e.Offset && offset-e.Offset < e.Length })
}

// A file system may allocate in units of up to a huge page, so only what is far
// from any data has to be a hole.
func TestExtentsCoverOldContentAndHolesStayHoles(t *testing.T) {
	for name, dir := range map[string]string{"on tmpfs": "/dev/shm", "on disk": "/var/tmp"} {
		t.Run(name, func(t *testing.T) {
			const offset, size = 8 * mib, 64 * mib
			q := start(t)
			file := namedFile(t, dir, offset+size+mib)
			for _, at := range []int64{0, offset + 16*mib, offset + size - 1} {
				_, err := file.WriteAt([]byte("old"), at)
				check(t, err)
			}
			q.add("ram", file, offset, size, unix.MAP_SHARED)[32*mib] = 1 // as QEMU does before it loads
			block := probe(t, q.request())[0].Block
			for at, want := range map[uint64]bool{0: true, 8 * mib: false, 16 * mib: true, 24 * mib: false, 32 * mib: true, 48 * mib: false, size - 1: true, size: false} {
				if covers(block.Extents, at) != want {
					t.Errorf("at %#x, want data: %v; extents: %x", at, want, block.Extents)
				}
			}
			if block.Resident() || allocated(t, file) > 12*mib {
				t.Errorf("%d bytes are allocated, and resident is %v", allocated(t, file), block.Resident())
			}
			if onTmpfs := block.FileSystem == "tmpfs"; block.Pinnable() != onTmpfs || dir == "/dev/shm" && !onTmpfs {
				t.Errorf("on %s, pinnable is %v", block.FileSystem, block.Pinnable())
			}
		})
	}
}

func TestTheProbeLeavesAnEmptyFileEmpty(t *testing.T) {
	q := start(t)
	q.addShared("ram", 4*mib)
	// A huge page would be split, and most of it stay.
	if block := probe(t, q.request())[0].Block; covers(block.Extents, 0) || block.Memory[0] != 0 {
		t.Errorf("the first page is still there; extents: %x", block.Extents)
	}
}

func TestPreallocatedMemoryIsResidentAndStaysSo(t *testing.T) {
	q := start(t)
	soil(q.addShared("ram", 4*mib))
	if block := probe(t, q.request())[0].Block; !block.Resident() || allocated(t, q.files[0]) != 4*mib {
		t.Errorf("%d bytes are allocated; extents: %x", allocated(t, q.files[0]), block.Extents)
	}
}

func TestSettleNoticesAFileThatHasShrunk(t *testing.T) {
	q := start(t)
	q.add("ram", memfd(3*mib), mib, 2*mib, unix.MAP_SHARED)
	block := probe(t, q.request())[0].Block
	check(t, block.Settle())
	check(t, q.files[0].Truncate(3*mib-1))
	if err := block.Settle(); err == nil || !strings.Contains(err.Error(), "shrunk") {
		t.Error(err)
	}
}

func TestFillTakesOnlyAFileThatCannotShrink(t *testing.T) {
	hugePages, _ := os.ReadFile("/sys/kernel/mm/transparent_hugepage/shmem_enabled")
	for _, sealed := range []bool{false, true} {
		q, file := start(t), memfd(4*mib)
		if sealed {
			_, err := unix.FcntlInt(file.Fd(), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW)
			check(t, err)
		}
		guest := q.add("ram", file, mib, 2*mib, unix.MAP_SHARED)
		block := probe(t, q.request())[0].Block
		want := sealed && strings.Contains(string(hugePages), "[never]")
		if filled := block.Fill(2*mib-4, []byte("last")); filled != want || (string(guest[2*mib-4:]) == "last") != want {
			t.Errorf("if sealed is %t, filled is %t, and the guest has %q", sealed, filled, guest[2*mib-4:])
		}
		if block.Fill(2*mib-3, []byte("over")) || block.Fill(2*mib+1, []byte("past")) {
			t.Error("it has written outside the block")
		}
		if block.Close(); block.Fill(0, []byte("late")) {
			t.Error("it has written to a block that is closed")
		}
	}
}

func TestCloseCanBeRepeated(t *testing.T) {
	q := start(t)
	q.addShared("ram", mib)
	block := probe(t, q.request())[0].Block
	block.Close()
	if block.Close(); block.Memory != nil {
		t.Error("the memory is still there")
	}
}
