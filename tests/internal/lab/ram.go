package lab

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
)

const pageSize = 4096

// Range is a range of guest addresses that is RAM.
type Range struct {
	Start, Size uint64
	Name        string
	ReadOnly    bool
}

// Monitored is a QEMU whose RAM can be read.
type Monitored interface {
	Human(line string) string
	PID() int
}

var ramLine = regexp.MustCompile(`([0-9a-f]{16})-([0-9a-f]{16}) \(prio -?\d+, (?:nv-)?(ram|rom)\): (\S+)`)

// RAM returns all of the guest's address space that is memory.
func RAM(t testing.TB, vm Monitored) (ranges []Range) {
	t.Helper()
	for view := range strings.SplitSeq(vm.Human("info mtree -f"), "FlatView") {
		if strings.Contains(view, `AS "memory"`) {
			for _, m := range ramLine.FindAllStringSubmatch(view, -1) {
				first, _ := strconv.ParseUint(m[1], 16, 64)
				last, _ := strconv.ParseUint(m[2], 16, 64)
				ranges = append(ranges, Range{Start: first, Size: last - first + 1, Name: m[4], ReadOnly: m[3] == "rom"})
			}
		}
	}
	if len(ranges) == 0 {
		t.Fatal("QEMU shows no RAM")
	}
	return ranges
}

// window is a range as QEMU itself maps it, whatever the backend.
type window struct {
	memory *os.File
	at     int64
}

// hostAddress returns where QEMU maps a guest address.
func hostAddress(t testing.TB, vm Monitored, address uint64) int64 {
	t.Helper()
	answer := strings.Fields(vm.Human(fmt.Sprintf("gpa2hva %#x", address)))
	at, err := strconv.ParseInt(answer[len(answer)-1], 0, 64)
	Check(t, err)
	return at
}

func openWindow(t testing.TB, vm Monitored, address uint64) window {
	t.Helper()
	at := hostAddress(t, vm, address)
	memory, err := os.OpenFile(fmt.Sprintf("/proc/%d/mem", vm.PID()), os.O_RDWR, 0)
	Need(t, !os.IsPermission(err), "the right to read its own child's memory")
	Check(t, err)
	return window{memory, at}
}

// Difference compares the ranges in two paused QEMUs, and says how they differ.
// It allocates whatever it reads.
func Difference(t testing.TB, a, b Monitored, ranges []Range) string {
	t.Helper()
	var differing int
	var first string
	buffers := [2][]byte{make([]byte, MiB), make([]byte, MiB)}
	for _, r := range ranges {
		windows := [2]window{openWindow(t, a, r.Start), openWindow(t, b, r.Start)}
		for at := uint64(0); at < r.Size; at += MiB {
			n := int(min(MiB, r.Size-at))
			for i, w := range windows {
				_, err := w.memory.ReadAt(buffers[i][:n], w.at+int64(at))
				Check(t, err)
			}
			for page := 0; page < n; page += pageSize {
				if end := min(n, page+pageSize); !bytes.Equal(buffers[0][page:end], buffers[1][page:end]) {
					if differing++; first == "" {
						first = fmt.Sprintf("%#x in %s", r.Start+at+uint64(page), r.Name)
					}
				}
			}
		}
		_, _ = windows[0].memory.Close(), windows[1].memory.Close()
	}
	if differing == 0 {
		return ""
	}
	return fmt.Sprintf("%d pages differ, the first at %s", differing, first)
}

// SameRAM fails the test unless two paused QEMUs have the same in all their RAM.
func SameRAM(t testing.TB, a, b Monitored) {
	t.Helper()
	if difference := Difference(t, a, b, RAM(t, a)); difference != "" {
		t.Fatal(difference)
	}
}

// Fill writes seeded noise to guest memory, which must lie in one range.
func Fill(t testing.TB, vm Monitored, address, size uint64) {
	t.Helper()
	w := openWindow(t, vm, address)
	defer w.memory.Close()
	noise := make([]byte, MiB)
	_, _ = rand.NewChaCha8([32]byte{byte(address >> 20), byte(address >> 28)}).Read(noise)
	for at := uint64(0); at < size; at += MiB {
		for page := 0; page < MiB; page += pageSize { // no two pages are alike
			copy(noise[page:], strconv.FormatUint(address+at+uint64(page), 16))
		}
		_, err := w.memory.WriteAt(noise[:min(MiB, size-at)], w.at+int64(at))
		Check(t, err)
	}
}

// FillWithText is Fill with data that compresses.
func FillWithText(t testing.TB, vm Monitored, address, size uint64) {
	t.Helper()
	var text []byte
	for uint64(len(text)) < size {
		text = fmt.Appendf(text, "{\"address\": %d, \"remark\": \"each line differs a little from the last\"}\n", address+uint64(len(text)))
	}
	Write(t, vm, address, text[:size])
}

// Write writes to guest memory, which must lie in one range.
func Write(t testing.TB, vm Monitored, address uint64, data []byte) {
	t.Helper()
	w := openWindow(t, vm, address)
	defer w.memory.Close()
	_, err := w.memory.WriteAt(data, w.at)
	Check(t, err)
}

// Resident returns how much of the VM's memfd backends is allocated.
func (vm *VM) Resident() (size uint64) {
	dir := fmt.Sprintf("/proc/%d/fd/", vm.PID())
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if target, _ := os.Readlink(dir + entry.Name()); strings.Contains(target, "memory-backend") {
			info, err := os.Stat(dir + entry.Name())
			Check(vm.t, err)
			size += uint64(info.Sys().(*syscall.Stat_t).Blocks) * 512
		}
	}
	return size
}
