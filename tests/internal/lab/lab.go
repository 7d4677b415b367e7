// Package lab is the harness for tests with real guests: QEMUs, proxies, a link
// that fails on cue, and a comparison of RAM.
package lab

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"
)

// MiB is a mebibyte.
const MiB = 1 << 20

// Patience bounds every wait. It is a guard against hangs, not a target.
var Patience = time.Minute

// Binary is the qrdma-proxy under test.
var Binary = os.Getenv("QRDMA_TEST_BINARY")

// Main builds the proxy, unless it was given one, and runs the tests.
func Main(m *testing.M) {
	if os.Getenv("RDMA_ADDR") != "" { // in a VM, everything is emulated
		Patience *= 5
	}
	if Binary != "" {
		os.Exit(m.Run())
	}
	dir, err := os.MkdirTemp("", "qrdma-bin-")
	if err == nil {
		err = os.Chmod(dir, 0o755)
	}
	Binary = filepath.Join(dir, "qrdma-proxy")
	if output, failed := exec.Command("go", "build", "-C", Root(), "-o", Binary, "./cmd/qrdma-proxy").CombinedOutput(); err != nil || failed != nil {
		fmt.Println("build the proxy:", err, failed, string(output))
		os.Exit(1)
	}
	code := m.Run()
	_ = os.RemoveAll(dir)
	os.Exit(code)
}

// Root returns the top of the checkout.
func Root() string {
	_, file, _, _ := runtime.Caller(0)
	return filepath.Join(filepath.Dir(file), "../../..")
}

// Script returns the path of one of the lab's scripts.
func Script(name string) string { return filepath.Join(Root(), "tests/lab", name) }

// Need skips a test that lacks something, and fails it in CI.
func Need(t testing.TB, has bool, what string) {
	t.Helper()
	if !has && os.Getenv("CI") != "" {
		t.Fatal("CI must run this test, which needs " + what)
	} else if !has {
		t.Skip("needs " + what)
	}
}

// NeedProgram is Need for a program on the PATH.
func NeedProgram(t testing.TB, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	Need(t, err == nil, name+"; `make test` installs it")
	return path
}

// NeedRoot is Need for privilege.
func NeedRoot(t testing.TB) {
	t.Helper()
	Need(t, os.Geteuid() == 0, "root")
}

// Long skips a test that CI has no time for. `make test-long` runs it.
func Long(t testing.TB) {
	t.Helper()
	if os.Getenv("QRDMA_TEST_LONG") == "" {
		t.Skip("a long test: `make test-long` runs it")
	}
}

var folder = sync.OnceValue(func() string {
	output, _ := exec.Command(Script("prepare")).Output()
	return strings.TrimSpace(string(output))
})

// Item returns the folder of something that tests/lab/prepare unpacks.
func Item(t testing.TB, name string) string {
	t.Helper()
	dir := filepath.Join(folder(), name)
	_, err := os.Stat(filepath.Join(dir, ".ready"))
	Need(t, err == nil, "`tests/lab/prepare "+name+"`")
	return dir
}

// Check fails the test at an error.
func Check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Eventually waits for a condition.
func Eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	pause := time.Millisecond
	for deadline := time.Now().Add(Patience); !holds(); pause = min(2*pause, 50*time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("waited in vain for " + what)
		}
		time.Sleep(pause)
	}
}

// RunStateMark returns bytes that look like the section of a migration stream that
// holds the run state. Any guest can put them in its RAM.
func RunStateMark(state string) []byte {
	const header = "\x04\x00\x00\x00\x2a\x0bglobalstate\x00\x00\x00\x00\x00\x00\x00\x01"
	const footer = "\x7e\x00\x00\x00\x2a"
	field := make([]byte, 4+100) // a length and a name
	field[3] = byte(len(state) + 1)
	copy(field[4:], state)
	return []byte(header + string(field) + footer)
}

// TempDir makes a folder under parent, which may be "". Its path is short enough
// for sockets, and every user may use it.
func TempDir(t testing.TB, parent string) string {
	t.Helper()
	dir, err := os.MkdirTemp(parent, "qt")
	Check(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	Check(t, os.Chmod(dir, 0o777))
	return dir
}

// Run runs a command that must succeed, and returns its output.
func Run(t testing.TB, command ...string) string {
	t.Helper()
	p := Start(t, command...)
	if code := p.Wait(); code != 0 {
		t.Fatalf("%q exited with %d: %s", command, code, p.Log())
	}
	return p.Output()
}

// Mount mounts a file system on a new folder, for the test's time.
func Mount(t testing.TB, arguments ...string) string {
	t.Helper()
	NeedRoot(t)
	dir := TempDir(t, "")
	Run(t, append(append([]string{"mount"}, arguments...), dir)...)
	t.Cleanup(func() { _ = exec.Command("umount", "--lazy", dir).Run() })
	return dir
}

// Contains fails the test unless text has all the parts.
func Contains(t testing.TB, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from:\n%s", part, text)
		}
	}
}
