// Package testguest is a guest for demos and tests: a 64 KiB BIOS for QEMU's pc
// and q35 machines, which starts in milliseconds and needs no disk.
//
// It sweeps over its hot pages for ever, checking that each holds what the last
// sweep wrote and writing something else, at times all zeros. Its serial port
// shows R when it is ready, a dot for each sweep, and ! when a page was wrong.
package testguest

import (
	"bytes"
	"context"
	_ "embed"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/notify"
)

//go:generate sh -c "as --32 -o guest.o guest.S && objcopy -O binary -j .text guest.o guest.bin && rm guest.o"

//go:embed guest.bin
var code []byte

// Base is the guest address of the first hot page. The cold ones follow them.
const Base = 1 << 20

// ErrCorrupt means that the guest has found a page that it did not write.
var ErrCorrupt = errors.New("the guest found its memory corrupted")

// Load says how much memory the guest uses, in bytes.
type Load struct {
	// Hot is rewritten at Rate bytes a second. Cold is filled with noise once.
	Hot, Rate, Cold int
	// Watched is how much memory, from address 0 on, the guest reads every 10 ms. Each
	// page of it that is not hot must keep its first word, zeros included.
	Watched int
}

// Image returns the file for QEMU's -bios.
func (l Load) Image() []byte {
	const size, parameters, resetVector, pageSize, ticks = 64 << 10, 0xff00, 0xfff0, 4096, 100
	image := make([]byte, size)
	copy(image, code)
	for i, pages := range []int{max(1, l.Hot/pageSize), l.Cold / pageSize, max(1, l.Rate/pageSize/ticks), l.Watched / pageSize} {
		binary.LittleEndian.PutUint32(image[parameters+4*i:], uint32(pages))
	}
	copy(image[resetVector:], []byte{0xe9, size - resetVector - 3, 0}) // jump to offset 0, by wrapping
	return image
}

// AwaitSweeps returns once the guest has ended n more sweeps, by the file that its
// serial port goes to. After two, it has checked each hot page.
func AwaitSweeps(ctx context.Context, serial string, n int) error {
	for first := -1; ; {
		output, _ := os.ReadFile(serial) // QEMU may not have made it yet
		sweeps := bytes.Count(output, []byte("."))
		if first < 0 {
			first = sweeps
		}
		if bytes.Contains(output, []byte("!")) {
			return ErrCorrupt
		} else if sweeps >= first+n {
			return nil
		}
		if err := notify.Sleep(ctx, 10*time.Millisecond); err != nil {
			return fmt.Errorf("the guest does not run: %w", err)
		}
	}
}
