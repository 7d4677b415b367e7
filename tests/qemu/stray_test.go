package qemu_test

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// The destination proxy writes private memory by QEMU's pid. These tests take that QEMU
// away, and look for writes that still go out.

// heavy returns a private guest whose first pass lasts for seconds under Prolong.
func heavy(g lab.Guest) lab.Guest {
	g = private(g)
	g.Size, g.Load.Cold = g.Size+32*MiB, g.Load.Cold+32*MiB
	return g
}

// awaitWrites waits until the proxy is writing pages to the destination's memory.
func awaitWrites(s *scene, ram lab.Mapping) {
	s.t.Helper()
	s.receiver.AwaitLog("block placed.*" + isPrivate)
	lab.Eventually(s.t, "pages to land", func() bool { return ram.Size("Rss") > 6*MiB })
}

// unread returns how many bytes wait in the TCP connections to a local address.
func unread(t *testing.T, address string) (size uint64) {
	port, err := strconv.Atoi(address[strings.LastIndexByte(address, ':')+1:])
	lab.Check(t, err)
	table, err := os.ReadFile("/proc/net/tcp")
	lab.Check(t, err)
	local := fmt.Sprintf("0100007F:%04X", port)
	for line := range strings.Lines(string(table)) {
		const established = "01"
		fields := strings.Fields(line)
		var unsent, received uint64
		_, _ = fmt.Sscanf(fields[4], "%x:%x", &unsent, &received)
		if fields[3] == established && fields[1] == local {
			size += received
		} else if fields[3] == established && fields[2] == local {
			size += unsent
		}
	}
	return size
}

func asleep(p *lab.Process) bool {
	threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/stat", p.PID()))
	for _, thread := range threads {
		if stat, _ := os.ReadFile(thread); !bytes.Contains(stat, []byte(") S ")) {
			return false
		}
	}
	return true
}

// freezeBeforePages stops the receiver between two frames, with more pages waiting in its
// sockets. A stop between its check of the pid and the write is a risk that remains.
func freezeBeforePages(s *scene, address string) {
	s.t.Helper()
	// A sender whose window is full sends nothing until the receiver has answered.
	lab.Eventually(s.t, "pages to wait for receive", func() bool {
		s.receiver.Signal(syscall.SIGCONT)
		freeze(s.t, s.sender)
		lab.Eventually(s.t, "receive to run out of work", func() bool { return unread(s.t, address) == 0 && asleep(s.receiver) })
		freeze(s.t, s.receiver)
		s.sender.Signal(syscall.SIGCONT)
		for began := time.Now(); time.Since(began) < 500*time.Millisecond; time.Sleep(10 * time.Millisecond) {
			if unread(s.t, address) > 16<<10 {
				return true
			}
		}
		return false
	})
}

func TestAQEMUThatIsKilledInMidWriteEndsTheMigration(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		for _, n := range []int{1, 3} {
			run(t, fmt.Sprintf("on %d channels", n), func(t *testing.T) {
				longUnless(t, g.QEMU == "10.0" && n == 1)
				s := &scene{t: t, from: heavy(g).Boot(t), to: heavy(g).Await(t)}
				ram := lab.MappingOf(t, s.to, 0)
				// Each write returns late, so some are under way whenever QEMU dies.
				trace := lab.TempDir(t, "") + "/trace"
				traced := lab.Proxies{Prefix: []string{lab.NeedProgram(t, "strace"), "--follow-forks", "--seccomp-bpf", "--output", trace,
					"--trace=process_vm_writev", "--inject=process_vm_writev:delay_exit=100ms", "--string-limit=0"}}
				var address string
				s.receiver, address = traced.StartReceiver(t, "--qmp", s.to.QMP)
				s.sender = channels(n).StartSender(t, address, "--qmp", s.from.QMP)
				awaitWrites(s, ram)
				s.to.Kill()
				s.staysAtTheSource("the destination QEMU")
				calls, err := os.ReadFile(trace)
				lab.Check(t, err)
				lab.Contains(t, string(calls), "process_vm_writev")
			})
		}
	})
}

// With exit-on-error=false, QEMU lives on after a failed load, and may use its memory for anything.
func TestAQEMUWhoseLoadHasFailedGetsNoMoreWrites(t *testing.T) {
	t.Parallel()
	for _, release := range []string{"10.0", "11.1"} {
		for _, n := range []int{1, 2} {
			run(t, fmt.Sprintf("QEMU %s on %d channels", release, n), func(t *testing.T) {
				longUnless(t, release == "10.0" && n == 1)
				g := heavy(lab.Guest{QEMU: release})
				s := &scene{t: t, from: g.Boot(t), to: g.Await(t)}
				ram := lab.MappingOf(t, s.to, 0)
				if n > 1 {
					s.from.Enable("multifd")
					s.to.Enable("multifd")
				}
				s.from.Prolong()
				s.to.Do("migrate-incoming", lab.Args{"uri": "unix:" + s.to.Path("in"), "exit-on-error": false})
				var address string
				s.receiver, address = lab.Proxies{}.StartReceiver(t, "--to", "unix:"+s.to.Path("in"))
				s.sender = channels(n).StartSender(t, address, "--qmp", s.from.QMP)
				awaitWrites(s, ram)
				freezeBeforePages(s, address)

				s.to.DoOutOfBand("yank", lab.Args{"instances": []lab.Args{{"type": "migration"}}})
				s.to.AwaitMigration("failed")
				before := ram.Content()
				s.receiver.Signal(syscall.SIGCONT)
				s.staysAtTheSource("the destination QEMU")
				if !bytes.Equal(ram.Content(), before) {
					t.Error("the proxy has written to a QEMU whose load had failed")
				}
			})
		}
	}
}

// pidNamespace is one in which a test starts some of its processes.
type pidNamespace struct {
	t             *testing.T
	inside, outer *os.File
}

// newPIDNamespace ties the test to its thread for good, since only a thread can choose the
// namespace of its children.
func newPIDNamespace(t *testing.T) pidNamespace {
	lab.NeedRoot(t)
	runtime.LockOSThread()
	open := func(path string) *os.File {
		f, err := os.Open(path)
		lab.Check(t, err)
		t.Cleanup(func() { _ = f.Close() })
		return f
	}
	ns := pidNamespace{t: t, outer: open("/proc/self/ns/pid")}
	lab.Check(t, unix.Unshare(unix.CLONE_NEWPID))
	first := lab.Start(t, "sleep", "infinity")
	lab.Check(t, unix.Setns(int(ns.outer.Fd()), unix.CLONE_NEWPID))
	ns.inside = open(fmt.Sprintf("/proc/%d/ns/pid", first.PID()))
	return ns
}

// do puts the processes that start starts into the namespace.
func (ns pidNamespace) do(start func()) {
	lab.Check(ns.t, unix.Setns(int(ns.inside.Fd()), unix.CLONE_NEWPID))
	defer func() { lab.Check(ns.t, unix.Setns(int(ns.outer.Fd()), unix.CLONE_NEWPID)) }()
	start()
}

var innermostPID = regexp.MustCompile(`(?m)^NSpid:.*\s(\d+)$`)

// pidOf returns the pid that a process has in the namespace.
func (ns pidNamespace) pidOf(p *lab.Process) int {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.PID()))
	lab.Check(ns.t, err)
	pid, err := strconv.Atoi(string(innermostPID.FindSubmatch(status)[1]))
	lab.Check(ns.t, err)
	return pid
}

// heirVariable has a range of addresses. With it, the test program only maps those, and waits.
const heirVariable = "QRDMA_TEST_HEIR"

func beHeir(addresses string) error {
	var start, end uintptr
	if _, err := fmt.Sscanf(addresses, "%x-%x", &start, &end); err != nil {
		return err
	}
	const flags, noFile = unix.MAP_PRIVATE | unix.MAP_ANONYMOUS | unix.MAP_FIXED_NOREPLACE, ^uintptr(0)
	if _, _, errno := unix.Syscall6(unix.SYS_MMAP, start, end-start, unix.PROT_READ|unix.PROT_WRITE, flags, noFile, 0); errno != 0 {
		return errno
	}
	fmt.Fprintln(os.Stderr, "mapped")
	time.Sleep(time.Hour)
	return nil
}

// Neither process has its addresses drawn at random, so both have their stacks in one place, and
// no address tells them apart.
func TestAProcessThatInheritsQEMUsPIDIsLeftAlone(t *testing.T) {
	eachRelease(t, func(t *testing.T, g lab.Guest) {
		for _, n := range []int{1, 3} {
			run(t, fmt.Sprintf("on %d channels", n), func(t *testing.T) {
				longUnless(t, g.QEMU == "10.0" && n == 1)
				self, err := os.Executable()
				lab.Check(t, err)
				s := &scene{t: t, from: heavy(g).Boot(t)}
				s.from.Prolong()
				ns := newPIDNamespace(t)
				var address string
				ns.do(func() {
					predictable := heavy(g)
					predictable.Prefix = []string{"setarch", "--addr-no-randomize"}
					s.to = predictable.Await(t)
					withOwnProc := lab.Proxies{Prefix: []string{lab.NeedProgram(t, "unshare"), "--mount-proc"}}
					s.receiver, address = withOwnProc.StartReceiver(t, "--qmp", s.to.QMP)
				})
				ram, pid := lab.MappingOf(t, s.to, 0), ns.pidOf(s.to.Process)
				s.sender = channels(n).StartSender(t, address, "--qmp", s.from.QMP)
				awaitWrites(s, ram)
				freezeBeforePages(s, address)

				s.to.Kill()
				var heir *lab.Process
				ns.do(func() {
					lab.Run(t, "sh", "-c", fmt.Sprintf("echo %d >/proc/sys/kernel/ns_last_pid", pid-1))
					// The old layout keeps the heir's own mappings far from QEMU's addresses.
					heir = lab.Start(t, "env", fmt.Sprintf("%s=%x-%x", heirVariable, ram.Start, ram.End),
						"setarch", "--addr-no-randomize", "--addr-compat-layout", self)
				})
				heir.AwaitLog("mapped")
				if got := ns.pidOf(heir); got != pid {
					t.Fatalf("the heir has pid %d, and QEMU had %d", got, pid)
				}
				s.receiver.Signal(syscall.SIGCONT)
				s.staysAtTheSource("the destination QEMU")
				inherited := lab.MappingAt(t, heir.PID(), ram.Start)
				if touched := inherited.End - inherited.Start - inherited.Absent(); touched > 0 {
					t.Errorf("the proxy has touched %d KiB of another process", touched>>10)
				}
			})
		}
	})
}
