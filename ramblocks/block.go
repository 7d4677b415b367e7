package ramblocks

import (
	"fmt"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// Extent is a range of a block.
type Extent struct{ Offset, Length uint64 }

// Block is a RAM block of the destination QEMU, mapped into this process.
type Block struct {
	// Memory is the guest's RAM. Touching it raises SIGBUS if its file system is
	// full or its file has shrunk.
	Memory []byte
	// Extents are the ranges that may hold old content. The rest are holes, which
	// read as zeros but are allocated by any access through Memory.
	Extents []Extent
	// FileSystem is the type of the file's file system, such as "tmpfs".
	FileSystem string
	// DAX means that the file is persistent memory, mapped without a page cache.
	DAX bool
	// Unnamed means that the file has no name by which an earlier guest could have used it.
	Unnamed bool
	// Address is where QEMU maps the block.
	Address uint64

	backing *backing
	mapped  []byte
	// fillable means that Fill may write to the file, which it does while it holds filling.
	fillable bool
	filling  sync.Mutex
}

func (b *backing) mapBlock(size uint64) (*Block, error) {
	extents, err := b.extents(size)
	if err != nil {
		return nil, fmt.Errorf("find its data: %w", err)
	}
	// Huge pages are QEMU's to reserve.
	mapped, err := unix.Mmap(int(b.file.Fd()), int64(b.Offset), int(b.Size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_NORESERVE)
	if err != nil {
		return nil, err
	}
	b.taken = true
	block := &Block{Memory: mapped[:size:size], Extents: extents, FileSystem: b.fileSystem, backing: b, mapped: mapped}
	block.Unnamed, block.Address = strings.HasSuffix(b.Path, " (deleted)"), b.start
	_ = unix.Madvise(mapped, unix.MADV_DONTDUMP) // a guest's secrets do not belong in a core file
	_ = unix.Madvise(mapped, unix.MADV_HUGEPAGE) // as QEMU does, so that its pages come out the same
	if block.FileSystem == "tmpfs" {
		_ = unix.Madvise(mapped, unix.MADV_RANDOM) // or unmapping marks each page as lately used, which is slow
	}
	block.fillable = b.takesWrites()
	var statx unix.Statx_t
	block.DAX = unix.Statx(int(b.file.Fd()), "", unix.AT_EMPTY_PATH, 0, &statx) == nil && statx.Attributes&unix.STATX_ATTR_DAX != 0
	return block, nil
}

// Pinnable says whether the block's pages may be pinned for a long time. Older
// kernels allow that for other files too, but can then lose what a device writes.
func (b *Block) Pinnable() bool { return b.FileSystem == "tmpfs" || b.FileSystem == "hugetlbfs" }

// Resident says whether the block has no holes, as with prealloc=on.
func (b *Block) Resident() bool {
	return len(b.Extents) == 1 && b.Extents[0].Length == uint64(len(b.Memory))
}

// Fill tries to store data through the block's file, and says whether it has. That fills a hole
// sooner than a copy into Memory, for which the kernel clears each page first. The kernel
// lets one thread write to a file at a time, so Fill leaves all others to Memory.
func (b *Block) Fill(offset uint64, data []byte) bool {
	if !b.fillable || offset > uint64(len(b.Memory)) || len(data) > len(b.Memory[offset:]) || !b.filling.TryLock() {
		return false
	}
	defer b.filling.Unlock()
	_, err := b.backing.file.WriteAt(data, int64(b.backing.Offset+offset))
	return err == nil
}

// Settle is the last step after writing. It makes persistent memory durable, and
// checks that the file still holds the block: writes to pinned pages succeed even
// when it does not.
func (b *Block) Settle() error {
	if b.mapped == nil { // closed, or made by the caller
		return nil
	}
	info, err := b.backing.file.Stat()
	if err != nil {
		return err
	}
	if uint64(info.Size()) < b.backing.Offset+uint64(len(b.Memory)) {
		return fmt.Errorf("its backing file has shrunk to %d bytes", info.Size())
	}
	if b.DAX {
		return unix.Msync(b.mapped, unix.MS_SYNC)
	}
	return nil
}

// Close unmaps the block. It does nothing on nil.
func (b *Block) Close() {
	if b != nil && b.mapped != nil {
		_ = unix.Munmap(b.mapped)
		_ = b.backing.file.Close()
		b.Memory, b.mapped = nil, nil
	}
}
