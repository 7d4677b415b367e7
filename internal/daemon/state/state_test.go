package state

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/stream"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newHistory(t *testing.T) File[[]report.Report] {
	return File[[]report.Report]{Path: filepath.Join(t.TempDir(), "history.json"), Version: 1}
}

func list(item string, n int) string { return "[" + strings.Repeat(item+",", n-1) + item + "]" }

func TestNoFileHoldsUpTheStartOrIsLost(t *testing.T) {
	data := func(text string) func(string) error {
		return func(path string) error { return os.WriteFile(path, []byte(`{"version":1,"data":`+text+`}`), 0o600) }
	}
	for name, create := range map[string]func(path string) error{
		"4 GiB":                     func(path string) error { return errors.Join(data("[]")(path), os.Truncate(path, 4<<30)) },
		"30 MB of reports":          data(list("{}", 10_000_000)),
		"3 MB of reports":           data(list("{}", 1_000_000)),
		"blocks in many reports":    data(list(`{"blocks":`+list("{}", 1024)+`}`, 2000)),
		"nulls in many reports":     data(list(`{"blocks":`+list("null", 4096)+`}`, 2000)),
		"reports behind a quote":    data(`[{"id":"\""},` + list("{}", 1_000_000)[1:]),
		"brackets that never close": data(strings.Repeat("[", 1<<20)),
		"brackets that never open":  data(strings.Repeat("],", 100)),
		"a FIFO":                    func(path string) error { return syscall.Mkfifo(path, 0o600) },
		"an endless device":         func(path string) error { return os.Symlink("/dev/zero", path) },
		"a folder":                  func(path string) error { return os.Mkdir(path, 0o700) },
		"a link to itself":          func(path string) error { return os.Symlink(path, path) },
	} {
		t.Run(name, func(t *testing.T) {
			f := newHistory(t)
			check(t, create(f.Path))
			made, err := os.Lstat(f.Path)
			check(t, err)
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			loaded := make(chan error, 1)
			go func() {
				_, err := f.Load()
				loaded <- err
			}()
			select {
			case err = <-loaded:
			case <-time.After(5 * time.Second):
				t.Fatal("Load has not returned")
			}
			runtime.ReadMemStats(&after)
			if used := after.TotalAlloc - before.TotalAlloc; used > 64<<20 {
				t.Errorf("Load has allocated %d MiB", used>>20)
			}
			if kept, _ := os.Lstat(f.Path + ".damaged"); err == nil || !os.SameFile(made, kept) {
				t.Errorf("the file has not been moved aside: %v", err)
			}
		})
	}
}

func TestAFileThatIsMovedAsideReplacesNoEarlierOne(t *testing.T) {
	f := newHistory(t)
	suffixes := []string{".damaged", ".2.damaged", ".3.damaged"}
	for _, suffix := range suffixes {
		check(t, os.WriteFile(f.Path, []byte(suffix), 0o600))
		if _, err := f.Load(); err == nil || !strings.Contains(err.Error(), "kept as "+f.Path+suffix) {
			t.Errorf("got %v", err)
		}
	}
	for _, suffix := range suffixes {
		if text, err := os.ReadFile(f.Path + suffix); string(text) != suffix {
			t.Errorf("%s has %q, %v", suffix, text, err)
		}
	}
}

func roundTrip[T any](t *testing.T, data T) {
	t.Helper()
	f := File[T]{Path: filepath.Join(t.TempDir(), "state.json"), Version: 1}
	check(t, f.Save(data))
	began := time.Now()
	got, err := f.Load()
	t.Log("loaded in", time.Since(began))
	if check(t, err); !reflect.DeepEqual(got, data) {
		t.Error("other data has come back")
	}
}

func TestTheLargestHistoryLoads(t *testing.T) {
	block := report.Block{
		Name: "0000:00:02.0:00.0:00.0/virtio-net-pci.rom", Size: 1 << 40, Placement: "staged",
		Reason: "pinning was refused (cannot allocate memory), and on-demand paging was refused (operation not supported)",
	}
	r := report.Report{Error: strings.Repeat(`[{,"\`, 2000), Blocks: slices.Repeat([]report.Block{block}, stream.MaxBlocks)}
	roundTrip(t, slices.Repeat([]report.Report{r}, 64+1024))
}

func TestTheAddressesOfALargeClusterLoad(t *testing.T) {
	peers := map[string][]netip.Addr{}
	for i := range 500 {
		peers[fmt.Sprintf("host%d.example.org", i)] = slices.Repeat([]netip.Addr{netip.MustParseAddr("2001:db8:1:2:3:4:5:6")}, 64)
	}
	roundTrip(t, peers)
}

func TestWhatCouldNotBeLoadedIsNotSaved(t *testing.T) {
	f := newHistory(t)
	check(t, f.Save([]report.Report{{ID: "earlier"}}))
	if f.Save(make([]report.Report, maxItems+1)) == nil {
		t.Error("it was saved")
	}
	if got, err := f.Load(); len(got) != 1 || err != nil {
		t.Errorf("got %d reports, %v", len(got), err)
	}
}
