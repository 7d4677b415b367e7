// Package compat_test migrates the QEMUs, guests and settings that users have.
// docs/compatibility.md lists the results.
package compat_test

import (
	"bytes"
	"fmt"
	"os"
	"slices"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/command/testguest"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

const (
	MiB       = lab.MiB
	smallSize = 24*MiB + lab.OddSize
)

var releases = []string{"7.2", "10.0", "11.1"}

func TestMain(m *testing.M) { lab.Main(m) }

func run(t *testing.T, name string, test func(*testing.T)) {
	t.Run(name, func(t *testing.T) {
		t.Parallel()
		test(t)
	})
}

// eachRelease runs a test on every QEMU, and in CI on those that are named.
func eachRelease(t *testing.T, inCI []string, test func(t *testing.T, release string)) {
	for _, release := range releases {
		run(t, "QEMU "+release, func(t *testing.T) {
			longUnless(t, slices.Contains(inCI, release))
			test(t, release)
		})
	}
}

func longUnless(t *testing.T, inCI bool) {
	if !inCI {
		lab.Long(t)
	}
}

// small returns the tiny guest in little memory, since these tests are many.
func small(release, machine string, args ...string) lab.Guest {
	return lab.Guest{QEMU: release, Machine: machine, Size: smallSize, Load: testguest.Load{Hot: MiB, Rate: 32 * MiB, Cold: MiB}, Args: args}
}

// channels returns proxies that use n channels, or at 0 their default.
func channels(n int) (p lab.Proxies) {
	if n > 0 {
		p.Send = []string{"--channels", fmt.Sprint(n)}
	}
	return p
}

// prolong keeps a migration from converging, until converge. QEMU sends a tenth of
// the bandwidth in one burst, which must be less than the guest's hot pages.
func prolong(from *lab.VM) {
	bandwidth := 8 * MiB
	if from.Guest.Linux {
		bandwidth = 64 * MiB
	}
	from.Set(lab.Args{"downtime-limit": 1, "max-bandwidth": bandwidth})
}

// converge lets a migration end once pages have come in several versions.
func converge(t *testing.T, from *lab.VM, sender *lab.Process) {
	t.Helper()
	lab.Eventually(t, "some passes", func() bool {
		info := from.Migration()
		return info.RAM.Pass >= 4 || info.Status == "completed" || sender.Exited()
	})
	from.Set(lab.Args{"downtime-limit": 5000, "max-bandwidth": 1024 * MiB})
}

// transfer migrates in several passes, and leaves both QEMUs paused.
func transfer(t *testing.T, p lab.Proxies, from, to *lab.VM) report.Report {
	t.Helper()
	prolong(from)
	sender, receiver := p.Start(t, from, to)
	converge(t, from, sender)
	return lab.Completed(t, sender, receiver)
}

// migrate is transfer, after which RAM is compared and the guest carries on.
func migrate(t *testing.T, p lab.Proxies, from, to *lab.VM) report.Report {
	t.Helper()
	r := transfer(t, p, from, to)
	lab.Arrived(t, from, to)
	return r
}

// listen has a waiting QEMU listen, and returns the URI.
func listen(to *lab.VM) string {
	uri := "unix:" + to.Path("in")
	to.Do("migrate-incoming", lab.Args{"uri": uri})
	return uri
}

// startAlone starts a migration without proxies.
func startAlone(from, to *lab.VM) { from.Do("migrate", lab.Args{"uri": listen(to)}) }

// sendFrom starts send --from, and returns the path that it listens on.
func sendFrom(t *testing.T, peer string) (sender *lab.Process, path string) {
	t.Helper()
	path = lab.TempDir(t, "") + "/out"
	sender = lab.Proxies{}.StartSender(t, peer, "--from", "unix:"+path)
	sender.AwaitLog("listening")
	return sender, path
}

func direct(t *testing.T, r report.Report, blocks ...string) {
	t.Helper()
	for _, block := range blocks {
		lab.Placed(t, r, block, rdmaproto.Staged, "TCP")
	}
	if r.BytesDirect == 0 {
		t.Error("no page was placed directly")
	}
}

func directPrivately(t *testing.T, r report.Report, block string) {
	t.Helper()
	lab.Placed(t, r, block, rdmaproto.Staged, "it is private memory")
	if r.BytesDirect == 0 {
		t.Error("no page was placed directly")
	}
}

// relayed checks that a stream which the proxy cannot parse was passed on whole.
func relayed(t *testing.T, r report.Report) {
	t.Helper()
	if r.BytesDirect != 0 || r.BytesRelayed < 2*MiB {
		t.Errorf("%d bytes were placed directly, and %d relayed", r.BytesDirect, r.BytesRelayed)
	}
}

// usedFile returns the path of a backing file that another guest has left behind.
func usedFile(t *testing.T, size int) string {
	t.Helper()
	path := lab.TempDir(t, "/dev/shm") + "/ram"
	lab.Check(t, os.WriteFile(path, bytes.Repeat([]byte{0xa5}, size), 0o600))
	return path
}

func onFile(g lab.Guest, path, share string) lab.Guest {
	g.Backend = "memory-backend-file,share=" + share + ",mem-path=" + path
	return g
}

type counts struct {
	Total, Remaining  uint64 // bytes
	Normal, Duplicate uint64 // pages with data, and of zeros
	PageSize          uint64 `json:"page-size"`
}

func ramCounts(t *testing.T, vm *lab.VM) counts {
	var info struct{ RAM counts }
	lab.Check(t, vm.Try("query-migrate", nil, &info))
	return info.RAM
}
