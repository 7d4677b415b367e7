package bench

import (
	"encoding/binary"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/prometheus/procfs"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// readerImage is a BIOS that waits until it finds QEMU's debug console, which only the
// destination has. Then it reads a byte of each page from 1 MiB up to end, prints a dot and
// halts. It does so little else that the cost of the host's page faults shows.
// It stays in real mode, in which TCG checks no segment limit.
func readerImage(end uint32) []byte {
	const size, resetVector = 64 << 10, 0xfff0
	word := func(value uint32) []byte { return binary.LittleEndian.AppendUint32(nil, value) }
	code := slices.Concat(
		[]byte{0xe2, 0xfe},            // wait: loop wait
		[]byte{0xe4, 0xe9},            // in al, 0xe9
		[]byte{0x3c, 0xe9},            // cmp al, 0xe9
		[]byte{0x75, 0xf8},            // jne wait
		[]byte{0x66, 0xbe}, word(mib), // mov esi, 1 MiB
		[]byte{0x67, 0x8a, 0x06},                 // read: mov al, [esi]
		[]byte{0x66, 0x81, 0xc6}, word(pageSize), // add esi, pageSize
		[]byte{0x66, 0x81, 0xfe}, word(end), // cmp esi, end
		[]byte{0x72, 0xed},       // jb read
		[]byte{0xba, 0xf8, 0x03}, // mov dx, 0x3f8
		[]byte{0xb0, '.'},        // mov al, '.'
		[]byte{0xee},             // out dx, al
		[]byte{0xf4},             // hlt
	)
	image := make([]byte, size)
	copy(image, code)
	copy(image[resetVector:], []byte{0xe9, size - resetVector - 3, 0}) // jump to offset 0, by wrapping
	return image
}

func (g guest) readerFile(t testing.TB) string {
	path := filepath.Join(lab.TempDir(t, ""), "reader")
	lab.Check(t, os.WriteFile(path, readerImage(uint32(g.size)), 0o644))
	return path
}

// timeFirstPass starts the migration of the guest of readerImage, and returns what
// its pass has cost the destination's vCPU thread, which does nothing else.
func (t *trial) timeFirstPass(start func()) sample {
	var cpus []struct {
		Thread int `json:"thread-id"`
	}
	lab.Check(t, t.to.Try("query-cpus-fast", nil, &cpus))
	fs, err := procfs.NewDefaultFS()
	lab.Check(t, err)
	thread, err := fs.Thread(t.to.PID(), cpus[0].Thread)
	lab.Check(t, err)
	used := func() (milliseconds, faults float64) {
		schedule, err := thread.Schedstat()
		lab.Check(t, err)
		stat, err := thread.Stat()
		lab.Check(t, err)
		return float64(schedule.RunningNanoseconds) / 1e6, float64(stat.MinFlt)
	}

	timeBefore, faultsBefore := used()
	start()
	// The kernel brings a thread's time up to date when it goes to sleep.
	lab.Eventually(t, "the guest to read its memory and halt", func() bool {
		output, err := os.ReadFile(t.to.Path("serial"))
		lab.Check(t, err)
		stat, err := thread.Stat()
		lab.Check(t, err)
		return len(output) > 0 && stat.State == "S"
	})
	timeAfter, faultsAfter := used()
	return sample{firstPass: timeAfter - timeBefore, firstPassFaults: faultsAfter - faultsBefore}
}
