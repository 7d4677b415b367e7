package ramblocks_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/ramblocks"
	"github.com/qrdma/qrdma-proxy/stream"
)

const (
	page = 4096
	mib  = 1 << 20
)

// fakeQEMU makes this process a destination QEMU: it maps RAM blocks, and loads
// the RAM records that are written to it.
type fakeQEMU struct {
	blocks  []stream.Block
	memory  map[string][]byte
	files   []*os.File
	records int // loaded so far
}

// add maps a range of a file as a block, and takes over the file.
func (q *fakeQEMU) add(name string, file *os.File, offset int64, size, flags int) []byte {
	memory, err := unix.Mmap(int(file.Fd()), offset, size, unix.PROT_READ|unix.PROT_WRITE, flags)
	if err != nil {
		panic(err)
	}
	if q.memory == nil {
		q.memory = map[string][]byte{}
	}
	q.blocks, q.files = append(q.blocks, stream.Block{Name: name, Size: uint64(size)}), append(q.files, file)
	q.memory[name] = memory
	return memory
}

func (q *fakeQEMU) addShared(name string, size int) []byte {
	return q.add(name, memfd(size), 0, size, unix.MAP_SHARED)
}

func (q *fakeQEMU) addPrivate(name string, size int) []byte {
	return q.add(name, memfd(size), 0, size, unix.MAP_PRIVATE)
}

func memfd(size int) *os.File {
	fd, err := unix.MemfdCreate("memory-backend-memfd", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err == nil {
		err = unix.Ftruncate(fd, int64(size))
	}
	if err != nil {
		panic(err)
	}
	return os.NewFile(uintptr(fd), "memfd")
}

func (q *fakeQEMU) exit() {
	for _, memory := range q.memory {
		_ = unix.Munmap(memory)
	}
	for _, file := range q.files {
		_ = file.Close()
	}
}

func (q *fakeQEMU) request() ramblocks.Request {
	return ramblocks.Request{PID: os.Getpid(), QEMU: q, Blocks: q.blocks, PageSize: page}
}

func (q *fakeQEMU) Write(p []byte) (int, error) {
	for rest := p; len(rest) > 0; {
		var err error
		if rest, err = q.load(rest); err != nil {
			return 0, err
		}
	}
	return len(p), nil
}

// load applies the first record, which must name its block, and returns the rest.
func (q *fakeQEMU) load(records []byte) (rest []byte, err error) {
	const zero, data, delta = 0x02, 0x08, 0x40
	word, end := binary.BigEndian.Uint64(records), 9+int(records[8])
	memory, known := q.memory[string(records[9:end])]
	if !known {
		return nil, errors.New("unknown block")
	}
	q.records++
	target, body := memory[word&^(page-1):][:page], records[end:]
	switch word % page {
	case zero:
		clear(target)
		return body[1:], nil
	case data:
		return body[copy(target, body):], nil
	case delta:
		end := 3 + binary.BigEndian.Uint16(body[1:])
		return body[end:], stream.ApplyDelta(target, body[3:end])
	}
	return nil, fmt.Errorf("unknown record %#x", word)
}
