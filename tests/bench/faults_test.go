package bench

import (
	"encoding/binary"
	"fmt"
	"time"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

const pageSize = 4096

// timeFaults starts a migration, switches it to postcopy, and stands in for a guest that
// reads one missing page after another while all other pages come at full speed.
func (t *trial) timeFaults(start func()) sample {
	const (
		stride = mib
		pause  = 2 * time.Millisecond
		fewest = 5
	)
	ram := findMapping(t, t.to)
	pagemap := openFile(t, fmt.Sprintf("/proc/%d/pagemap", t.to.PID()))
	isPresent := func(offset int64) bool {
		var entry [8]byte
		_, err := pagemap.ReadAt(entry[:], (ram.base+offset)/pageSize*int64(len(entry)))
		lab.Check(t, err)
		return binary.NativeEndian.Uint64(entry[:])>>63 == 1
	}

	// The cap holds only before the switch, and leaves nearly all pages for after it.
	t.from.Set(lab.Args{"max-bandwidth": 8 * mib, "max-postcopy-bandwidth": 0})
	start()
	t.from.Do("migrate-start-postcopy", nil)
	lab.Eventually(t, "postcopy to begin", func() bool { return !t.to.Event("MIGRATIONpostcopy-active").IsZero() })
	t.to.AwaitState("paused")

	// QEMU sends upwards, from the start or from the last fault, so the reads go
	// downwards. They end where they meet the pages that have come by themselves.
	var times []float64
	for offset := int64(t.to.Guest.Size - stride); offset > 0 && !isPresent(offset); offset -= stride {
		began := time.Now()
		_, err := ram.ReadAt(make([]byte, 1), offset)
		lab.Check(t, err)
		times = append(times, time.Since(began).Seconds()*1000)
		time.Sleep(pause)
	}
	if len(times) < fewest {
		t.Fatalf("postcopy has ended after only %d faults", len(times))
	}
	all := spreadOf(times)
	return sample{faultTime: all.median, slowestFault: all.most, faultsTimed: float64(len(times))}
}
