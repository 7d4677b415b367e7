package proc

import (
	"errors"
	"os"
	"os/exec"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

// reusedPID returns access to a process that has been opened, as it would be if this
// process had its number now. It also returns a page that such a write could reach.
func reusedPID(t *testing.T) (child *exec.Cmd, m *Memory, page []byte) {
	child = exec.Command("cat")
	in, _ := child.StdinPipe()
	out, _ := child.StdoutPipe()
	if err := child.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = child.Process.Kill(), child.Wait() })
	_, _ = in.Write([]byte{1})
	_, _ = out.Read(make([]byte, 1)) // so it has its own stack by now
	process := PID(child.Process.Pid).Open()
	t.Cleanup(process.Close)
	m, err := process.Memory()
	if err == nil {
		page, err = unix.Mmap(-1, 0, 4096, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Munmap(page) })
	process.pid = PID(os.Getpid())
	return child, m, page
}

func writeTo(m *Memory, page []byte) error {
	return m.Write([]Range{{uint64(uintptr(unsafe.Pointer(&page[0]))), []byte{0xee}}})
}

func TestThePidfdStopsAWriteOnceTheProcessHasExited(t *testing.T) {
	child, m, page := reusedPID(t)
	m.anchor.Address = uint64(uintptr(unsafe.Pointer(&page[1]))) // so that it does not
	if err := writeTo(m, page); err != nil || page[0] == 0 {
		t.Fatalf("with both checks out of the way, the write does not land: %v", err)
	}
	page[0] = 0
	_, _ = child.Process.Kill(), child.Wait()
	if err := writeTo(m, page); !errors.Is(err, ErrDied) || page[0] != 0 {
		t.Errorf("the write gives %v, and leaves %#x", err, page[0])
	}
}

func TestTheAnchorStopsAWriteIfThePidIsReusedJustAfterThePoll(t *testing.T) {
	_, m, page := reusedPID(t)
	if err := writeTo(m, page); err == nil || page[0] != 0 {
		t.Errorf("the write gives %v, and leaves %#x", err, page[0])
	}
}
