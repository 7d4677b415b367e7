package ramblocks_test

import (
	"bytes"
	"context"
	"errors"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/ramblocks"
)

// The tests share this process's mappings, so none runs in parallel.

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// start returns a QEMU, and checks that the test leaves no file or mapping behind.
func start(t *testing.T) *fakeQEMU {
	held := func() (n int) {
		links, _ := filepath.Glob("/proc/self/fd/*")
		for _, link := range links {
			if info, err := os.Stat(link); err == nil && info.Mode().IsRegular() {
				if target, _ := os.Readlink(link); strings.HasPrefix(target, "/") {
					n++
				}
			}
		}
		mappings, err := ramblocks.SharedMappings(os.Getpid())
		check(t, err)
		return n + len(mappings)
	}
	q, before := new(fakeQEMU), held()
	t.Cleanup(func() {
		if q.exit(); held() != before {
			t.Errorf("%d files or mappings have leaked", held()-before)
		}
	})
	return q
}

func probe(t *testing.T, request ramblocks.Request) []ramblocks.Result {
	t.Helper()
	results, err := ramblocks.Probe(t.Context(), request)
	check(t, err)
	for _, r := range results {
		t.Cleanup(r.Block.Close)
	}
	return results
}

// namedFile makes a sparse file in a folder, or among the temporary files.
func namedFile(t *testing.T, dir string, size int64) *os.File {
	t.Helper()
	file, err := os.CreateTemp(dir, "guest ram ")
	check(t, err)
	t.Cleanup(func() { _, _ = file.Close(), os.Remove(file.Name()) })
	check(t, file.Truncate(size))
	return file
}

// wantMapped checks that a result is the very memory that QEMU has.
func wantMapped(t *testing.T, r ramblocks.Result, memory []byte) {
	t.Helper()
	if r.Block == nil || r.Reason != "" || len(r.Block.Memory) != len(memory) {
		t.Fatalf("the block is not mapped whole: %q", r.Reason)
	}
	last := len(memory) - 1
	before := memory[last]
	if r.Block.Memory[last] = ^before; memory[last] == before {
		t.Fatal("QEMU does not see a write to the block")
	}
	memory[last] = before
}

func wantLeft(t *testing.T, r ramblocks.Result, reason string) {
	t.Helper()
	if r.Block != nil || !strings.Contains(r.Reason, reason) {
		t.Fatalf("mapped: %v, with the reason %q; want none, because %q", r.Block != nil, r.Reason, reason)
	}
}

func isZero(memory []byte) bool { return bytes.Count(memory, []byte{0}) == len(memory) }

func soil(memory []byte) []byte {
	copy(memory, bytes.Repeat([]byte{0xa5}, len(memory)))
	return bytes.Clone(memory)
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

func TestBlocksOfEqualSizeAreToldApart(t *testing.T) {
	q := start(t)
	q.addPrivate("private", mib)
	for _, name := range []string{"c", "a", "/objects/d", "b"} {
		q.addShared(name, mib)
	}
	request := q.request()
	slices.Reverse(request.Blocks[1:4])
	results := probe(t, request)
	wantLeft(t, results[0], "not shared")
	for i, b := range request.Blocks[1:] {
		wantMapped(t, results[i+1], q.memory[b.Name])
	}
	for name, memory := range q.memory {
		if !isZero(memory) {
			t.Errorf("the probe is left in %s", name)
		}
	}
}

func TestAFileThatOnlyHasTheRightSizeIsNotTaken(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := start(t)
		private, bystander := q.addPrivate("ram", mib), q.addShared("not migrated", mib)
		before := soil(bystander)
		request := q.request()
		request.Blocks = request.Blocks[:1]
		wantLeft(t, probe(t, request)[0], "not shared")
		if !isZero(private) || !bytes.Equal(bystander, before) {
			t.Error("the probe has left a trace")
		}
	})
}

func TestBlocksAtOffsetsOfOneFileKeepToTheirRanges(t *testing.T) {
	q := start(t)
	file := namedFile(t, "", 8*mib)
	want := soil(make([]byte, 8*mib))
	_, err := file.Write(want)
	check(t, err)
	high, low := q.add("high", file, 5*mib, 2*mib, unix.MAP_SHARED), q.add("low", file, mib+page, 2*mib, unix.MAP_SHARED)
	results := probe(t, q.request())
	wantMapped(t, results[0], high)
	wantMapped(t, results[1], low)

	clear(want[5*mib:][:page])
	clear(want[mib+page:][:page])
	if got, _ := os.ReadFile(file.Name()); !bytes.Equal(got, want) {
		t.Error("the file differs in more than the blocks' first pages, or these are not zeros")
	}
	for _, r := range results {
		if !slices.Equal(r.Block.Extents, []ramblocks.Extent{{Length: 2 * mib}}) {
			t.Errorf("extents: %v", r.Block.Extents)
		}
	}
}

func TestASlowQEMUIsWaitedFor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := start(t)
		first, second := q.addShared("first", mib), q.addShared("second", mib)
		channel := make(chan []byte, 8)
		go func() {
			for records := range channel {
				for len(records) > 0 {
					time.Sleep(time.Second)
					records, _ = q.load(records)
				}
			}
		}()
		defer close(channel)
		request := q.request()
		request.QEMU = writerFunc(func(p []byte) (int, error) { channel <- bytes.Clone(p); return len(p), nil })
		results := probe(t, request)
		wantMapped(t, results[0], first)
		wantMapped(t, results[1], second)

		placed := soil(results[0].Block.Memory)
		soil(results[1].Block.Memory)
		time.Sleep(time.Minute)
		if !bytes.Equal(first, placed) || !bytes.Equal(second, placed) {
			t.Error("a record of the probe has landed on a page that was placed after it")
		}
	})
}

func TestAMappingThatIsExcludedIsNeverWrittenTo(t *testing.T) {
	q := start(t)
	file := namedFile(t, "", mib)
	source := soil(q.add("the source's", file, 0, mib, unix.MAP_SHARED))
	q.addShared("of the same size", mib)
	other := q.addShared("of another size", 2*mib)
	request := q.request()
	request.Exclude = func(m ramblocks.Mapping) string {
		if m.Path == file.Name() {
			return "the source runs on it"
		}
		return ""
	}
	results := probe(t, request)
	wantLeft(t, results[0], "the source runs on it")
	wantLeft(t, results[1], "the source runs on it")
	wantMapped(t, results[2], other)
	if !bytes.Equal(q.memory["the source's"], source) {
		t.Error("the source's memory has changed")
	}
}

func TestSomeBlocksAreNotProbed(t *testing.T) {
	for _, c := range []struct {
		name, reason string
		prepare      func(*testing.T, *fakeQEMU)
	}{
		{"private memory", "not shared", func(_ *testing.T, q *fakeQEMU) { q.addPrivate("ram", mib) }},
		{"a device's", "belongs to a device", func(_ *testing.T, q *fakeQEMU) { q.addShared("0000:00:02.0/vm0", mib) }},
		{"one that is longer than QEMU's mapping", "not shared", func(_ *testing.T, q *fakeQEMU) {
			q.addShared("ram", mib)
			q.blocks[0].Size += page
		}},
		{"one that is shorter than a page", "not shared", func(_ *testing.T, q *fakeQEMU) { q.addShared("ram", page/2) }},
		{"one on a network file system", "the source might share", func(t *testing.T, q *fakeQEMU) {
			ramblocks.Distrust(t, unix.TMPFS_MAGIC)
			q.addShared("ram", mib)
		}},
		{"two on one range of a file", "twice", func(_ *testing.T, q *fakeQEMU) {
			q.addShared("a", mib)
			q.add("b", q.files[0], 0, mib, unix.MAP_SHARED)
		}},
	} {
		t.Run(c.name, func(t *testing.T) {
			q := start(t)
			c.prepare(t, q)
			for _, r := range probe(t, q.request()) {
				wantLeft(t, r, c.reason)
			}
			if q.records > 0 {
				t.Errorf("QEMU was sent %d records", q.records)
			}
		})
	}
}

func TestAMappingThatTheKernelHasSplitIsOneBlock(t *testing.T) {
	q := start(t)
	memory := q.addShared("ram", 3*mib)
	check(t, unix.Madvise(memory[mib:2*mib], unix.MADV_DONTDUMP))
	wantMapped(t, probe(t, q.request())[0], memory)
}

// Only map_files leads to such a file.
func TestAFileThatQEMUHasClosedTakesPrivilege(t *testing.T) {
	q := start(t)
	memory := q.addShared("ram", mib)
	check(t, q.files[0].Close())
	links, _ := filepath.Glob("/proc/self/map_files/*")
	if _, err := os.Stat(links[0]); err != nil {
		wantLeft(t, probe(t, q.request())[0], "run the proxy as root")
	} else {
		wantMapped(t, probe(t, q.request())[0], memory)
	}
}

func TestAProbeThatCannotFinishFails(t *testing.T) {
	errCause := errors.New("the cause")
	for _, c := range []struct {
		name string
		// write handles the probe's nth write: the nonces, the fence, the zeros.
		write func(q *fakeQEMU, n int, p []byte, cancel context.CancelCauseFunc) error
		want  string
	}{
		{"QEMU has gone", func(*fakeQEMU, int, []byte, context.CancelCauseFunc) error { return errCause }, "the cause"},
		{"it is cancelled", func(_ *fakeQEMU, _ int, _ []byte, cancel context.CancelCauseFunc) error {
			time.AfterFunc(time.Second, func() { cancel(errCause) })
			return nil
		}, "the cause"},
		{"QEMU stops before the fence", func(q *fakeQEMU, n int, p []byte, _ context.CancelCauseFunc) (err error) {
			if n == 0 {
				_, err = q.Write(p)
			}
			return err
		}, "has stopped loading"},
		{"QEMU goes once the block is mapped", func(q *fakeQEMU, n int, p []byte, _ context.CancelCauseFunc) error {
			if _, err := q.Write(p); n < 2 {
				return err
			}
			return errCause
		}, "the cause"},
	} {
		t.Run(c.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				q := start(t)
				q.addShared("shared", mib)
				q.addPrivate("private", mib)
				ctx, cancel := context.WithCancelCause(t.Context())
				defer cancel(nil)
				request, n := q.request(), -1
				request.QEMU = writerFunc(func(p []byte) (int, error) {
					n++
					return len(p), c.write(q, n, p, cancel)
				})
				if results, err := ramblocks.Probe(ctx, request); results != nil || err == nil || !strings.Contains(err.Error(), c.want) {
					t.Errorf("got %v and %v, want %q", results, err, c.want)
				}
			})
		})
	}
}

func TestAProcessThatDoesNotExistIsAnError(t *testing.T) {
	if _, err := ramblocks.Probe(t.Context(), ramblocks.Request{PID: math.MaxInt32}); !errors.Is(err, fs.ErrNotExist) {
		t.Error(err)
	}
}

func TestMappingsOverlapOnlyWithinOneFile(t *testing.T) {
	m := ramblocks.Mapping{Device: 1, Inode: 2, Offset: 100, Size: 100}
	for other, want := range map[ramblocks.Mapping]bool{
		m: true,
		{Device: 1, Inode: 2, Offset: 199, Size: 50}:  true,
		{Device: 1, Inode: 2, Offset: 0, Size: 300}:   true,
		{Device: 1, Inode: 2, Offset: 200, Size: 50}:  false,
		{Device: 1, Inode: 2, Offset: 0, Size: 100}:   false,
		{Device: 1, Inode: 3, Offset: 100, Size: 100}: false,
		{Device: 4, Inode: 2, Offset: 100, Size: 100}: false,
	} {
		if m.Overlaps(other) != want || other.Overlaps(m) != want {
			t.Errorf("%+v: want %v", other, want)
		}
	}
}
