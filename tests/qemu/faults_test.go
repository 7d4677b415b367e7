package qemu_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/command/testguest"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// outcome is where a fault leaves the guest. Where it races with the migration,
// several are right.
type outcome int

const (
	stays  outcome = 1 << iota // it runs at the source
	paused                     // it runs nowhere, and the operator decides
	moves                      // it runs at the destination
	dies                       // with the QEMU that had it, after it had moved
)

func (o outcome) String() string {
	var names []string
	for i, name := range []string{"stays", "is paused", "moves", "dies"} {
		if o&(1<<i) != 0 {
			names = append(names, name)
		}
	}
	return strings.Join(names, " or ")
}

type fault struct {
	name   string
	inject func(*cell)
	// settle, if set, runs once the wire has let go.
	settle func(*cell)
	// cause is what a proxy says of the fault in the first pass or a later one.
	cause string
	// late has the outcomes from the last pass on. Before that, the guest stays.
	late [5]outcome
	// slow means that only heartbeats find the fault.
	slow bool
	// tmpfs gives the destination a small file system of its own.
	tmpfs bool
	// storage means that the fault hits the destination's backing file.
	storage bool
}

var faults = []fault{
	{name: "send is killed", cause: "lost the peer proxy", late: [5]outcome{stays, stays, stays, moves, moves},
		inject: func(c *cell) { c.sender.Kill() }},
	{name: "receive is killed", cause: "lost the peer proxy", late: [5]outcome{stays, stays, stays, paused, moves},
		inject: func(c *cell) { c.receiver.Kill() }},
	{name: "the destination QEMU is killed", cause: "the destination QEMU", late: [5]outcome{stays, stays, stays, stays, dies},
		inject: func(c *cell) { c.to.Kill() }},
	{name: "send freezes", slow: true, cause: "lost the peer proxy|no such migration", late: [5]outcome{stays, stays | paused, stays | paused, moves, moves},
		inject: func(c *cell) { freeze(c.t, c.sender) }, settle: func(c *cell) { c.thaw(c.sender, c.receiver) }},
	{name: "receive freezes", slow: true, cause: "lost the peer proxy|peer proxy reports", late: [5]outcome{stays, stays, stays, paused | moves, moves},
		inject: func(c *cell) { freeze(c.t, c.receiver) }, settle: func(c *cell) { c.thaw(c.receiver, c.sender) }},
	{name: "the link is reset", cause: "did not come back within 1s", late: [5]outcome{stays, stays, stays, paused, moves},
		inject: func(c *cell) { c.wire.SetDown(true) }},
	{name: "the link falls silent", slow: true, cause: "nothing heard from the peer", late: [5]outcome{stays, stays, stays, paused, moves},
		inject: func(c *cell) { c.wire.SetSilent(true) }},
	{name: "migrate_cancel", cause: "was cancelled", late: [5]outcome{stays | moves, stays, stays, moves, moves},
		inject: (*cell).cancel},
	{name: "Ctrl-C for send", cause: "interrupted by a signal", late: [5]outcome{stays | moves, stays | moves, stays | moves, stays | moves, moves},
		inject: func(c *cell) { c.sender.Signal(syscall.SIGINT) }},
	{name: "Ctrl-C for receive", cause: "interrupted by a signal", late: [5]outcome{stays | moves, stays | moves, stays | moves, stays | moves, moves},
		inject: func(c *cell) { c.receiver.Signal(syscall.SIGINT) }},
	{name: "the file system fills up", storage: true, tmpfs: true, cause: "its file system is full", late: [5]outcome{stays, moves, moves, moves, moves},
		inject: (*cell).fillUp, settle: (*cell).makeRoom},
	{name: "the backing file shrinks", storage: true, cause: "its backing file has shrunk", late: [5]outcome{stays, stays, stays, stays, dies},
		inject: func(c *cell) { lab.Check(c.t, os.Truncate(c.ram, 2*MiB)) }},
}

// setup is a kind of migration that the faults strike.
type setup struct {
	release  string
	channels int
	private  bool
	// postcopy turns postcopy-ram on. The migration still ends by precopy.
	postcopy bool
	// inCI says which cells CI has time for. Nil means none.
	inCI func(fault, phase) bool
}

func (s setup) String() string {
	name := fmt.Sprintf("QEMU %s on %d channels", s.release, s.channels)
	if s.private {
		name += " in private memory"
	}
	if s.postcopy {
		name += " with postcopy-ram"
	}
	return name
}

// cells returns an inCI for some faults in one phase.
func cells(at phase, names ...string) func(fault, phase) bool {
	return func(f fault, p phase) bool { return p == at && slices.Contains(names, f.name) }
}

var setups = []setup{
	// CI has each slow fault in the two phases that tell most.
	{release: "10.0", channels: 2, inCI: func(f fault, p phase) bool { return !f.slow || p == firstPass || p == finish }},
	{release: "7.2", channels: 1, inCI: cells(laterPass, "the link is reset")},
	{release: "11.1", channels: 2},
	{release: "10.0", channels: 1, private: true, inCI: cells(switchover, "the destination QEMU is killed", "migrate_cancel")},
	{release: "11.1", channels: 2, private: true},
	{release: "10.0", channels: 1, postcopy: true, inCI: cells(firstPass, "the file system fills up")},
	{release: "7.2", channels: 1, private: true, postcopy: true, inCI: cells(laterPass, "Ctrl-C for receive")},
}

// TestNoFaultLosesTheGuestOrRunsItTwice is the fault matrix.
func TestNoFaultLosesTheGuestOrRunsItTwice(t *testing.T) {
	t.Parallel()
	for _, s := range setups {
		for _, f := range faults {
			if f.storage && s.private {
				continue
			}
			for _, p := range phases {
				run(t, fmt.Sprintf("%v/%s/%v", s, f.name, p), func(t *testing.T) {
					longUnless(t, s.inCI != nil && s.inCI(f, p))
					playCell(t, s, f, p)
				})
			}
		}
	}
}

// cell is one fault in one phase.
type cell struct {
	*scene
	setup setup
	phase phase
	ram   string // the destination's backing file
}

func playCell(t *testing.T, s setup, f fault, p phase) {
	g, proxies := p.guest(newest(lab.Guest{QEMU: s.release})), channels(s.channels)
	if s.private {
		g.Backend = lab.Private
	}
	c, scratch := &cell{setup: s, phase: p, ram: lab.TempDir(t, "/dev/shm") + "/ram"}, lab.TempDir(t, "")
	if f.tmpfs {
		c.ram = lab.Mount(t, "-t", "tmpfs", "-o", fmt.Sprint("size=", g.Size+4*MiB), "tmpfs") + "/ram"
	}
	from := g.Boot(t)
	if s.postcopy {
		lab.NeedRoot(t) // for userfaultfd
		from.Enable("postcopy-ram")
	}
	p.pace(from)
	settings, sockets := settingsOf(t, from), socketsOf(from)
	if !s.private {
		g.Backend = onFile(c.ram)
	}
	proxies.Both, proxies.Prefix = []string{"--resume-timeout", "1s"}, []string{"env", "TMPDIR=" + scratch}
	c.scene = newScene(t, proxies, from, g.Start(t, "-incoming", "defer"), p)

	c.at(p, func() { f.inject(c) })
	if f.settle != nil {
		f.settle(c)
	}
	got, want := c.judge(), stays
	if p >= lastPass {
		want = f.late[p-lastPass]
	}
	if got&want == 0 {
		t.Errorf("the guest %v; want that it %v", got, want)
	}
	// QEMU shuts its socket down before it notes a cancellation. If its migration thread writes in
	// between, QEMU itself takes that for a failure, and the proxies can only repeat it.
	if f.name == "migrate_cancel" && from.Migration().Status == "failed" {
		f.cause += "|its migration has failed"
	}
	for _, proxy := range c.survivors() {
		if says := proxy.Report().Error; (p == firstPass || p == laterPass) && !slices.ContainsFunc(strings.Split(f.cause, "|"), func(cause string) bool { return strings.Contains(says, cause) }) {
			t.Errorf("%q is missing from: %s", f.cause, says)
		}
	}
	t.Logf("the guest %v\nsend exits with %d: %s\nreceive exits with %d: %s", got, c.sender.Wait(), lastWords(c.sender), c.receiver.Wait(), lastWords(c.receiver))

	if left, _ := os.ReadDir(scratch); len(left) > 2-len(c.survivors()) { // one that is killed leaves its folder
		t.Errorf("the proxies have left %v behind", left)
	}
	lab.Eventually(t, "the source QEMU to close its connections", func() bool { return socketsOf(from) == sockets })
	if got == moves {
		c.runsAtTheDestination()
	}
	if got == moves || got == dies {
		return
	}
	if c.sender.Wait() > 0 && !reflect.DeepEqual(settings, settingsOf(t, from)) {
		t.Error("the source's settings were not put back")
	}
	if c.to.Kill(); got == paused {
		from.Do("cont", nil)
	}
	from.AwaitRunning()
	from.Converge()
	lab.Proxies{}.Migrate(t, from)
}

// judge waits for the end, and checks that each exit code tells the truth.
func (c *cell) judge() (got outcome) {
	t := c.t
	sent, received := c.sender.Wait(), c.receiver.Wait()
	lab.Eventually(t, "the source QEMU to settle", func() bool {
		return c.from.Migration().Ended() && c.from.State() != "finish-migrate"
	})
	if c.phase >= deviceState { // earlier, QEMU may hang on a cut multifd stream
		c.to.State() // its events have come once it has answered
	}
	c.neverTwice()
	switch source := c.from.State(); {
	case source == "running":
		got = stays
	case !c.destinationHasRun():
		got = paused
	case c.survives(c.to):
		got = moves
	default:
		got = dies
	}
	for _, proxy := range c.survivors() {
		r := proxy.Report()
		switch code := proxy.Wait(); {
		case code == 0 && c.destinationHasRun():
		case code == 1 && !c.destinationHasRun() && (got == stays || proxy == c.receiver):
		// The devices' state is on its way right behind the seal.
		case code == 3 && r.OutcomeUnknown && c.phase >= switchover:
			// With postcopy on, a receiver that has seen its QEMU exit says so, and need not ask for its status.
			ask := "status"
			if proxy == c.receiver && c.setup.postcopy && c.to.State() == "gone" && !strings.Contains(proxy.Log(), "ask both QEMUs") {
				ask = "the destination QEMU has exited. If the source QEMU is in postcopy-paused"
			}
			lab.Contains(t, proxy.Log(), "The outcome is unknown", ask, "cont the source")
		default:
			t.Errorf("%s exited with %d, and the guest %v", r.Role, code, got)
		}
	}
	if got == paused && sent != 3 && received != 3 {
		t.Error("the guest runs nowhere, and neither proxy has exited with 3")
	}
	if got == paused && c.to.State() == "paused" { // the operator may choose either copy
		lab.SameRAM(t, c.from, c.to)
	}
	return got
}

// survives waits for a running guest to go over its memory, or to die of that.
func (c *cell) survives(vm *lab.VM) bool {
	before, _ := os.ReadFile(vm.Path("serial"))
	lab.Eventually(c.t, "the guest to run or die", func() bool {
		now, _ := os.ReadFile(vm.Path("serial"))
		return vm.Exited() || len(now) >= len(before)+2
	})
	return !vm.Exited()
}

// survivors returns the proxies that have exited by themselves.
func (c *cell) survivors() []*lab.Process {
	return slices.DeleteFunc([]*lab.Process{c.sender, c.receiver}, func(p *lab.Process) bool {
		p.Wait()
		return p.Cmd.ProcessState.Sys().(syscall.WaitStatus).Signal() == syscall.SIGKILL
	})
}

func lastWords(p *lab.Process) string {
	_, words, _ := strings.Cut(p.Log(), "qrdma-proxy: ")
	return strings.TrimSpace(words)
}

func socketsOf(vm *lab.VM) (n int) {
	links, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", vm.PID()))
	for _, link := range links {
		if target, _ := os.Readlink(link); strings.HasPrefix(target, "socket:") {
			n++
		}
	}
	return n
}

// cancel does not wait for a QEMU that answers nothing until its last pass is out.
func (c *cell) cancel() {
	if c.phase == lastPass {
		go func() { _ = c.from.Try("migrate_cancel", nil, nil) }()
	} else {
		c.from.Do("migrate_cancel", nil)
	}
}

func freeze(t *testing.T, p *lab.Process) {
	p.Signal(syscall.SIGSTOP)
	var info unix.Siginfo
	lab.Check(t, unix.Waitid(unix.P_PID, p.PID(), &info, unix.WSTOPPED, nil))
}

// thaw wakes a proxy once the other has given up on it.
func (c *cell) thaw(frozen, other *lab.Process) {
	other.Wait()
	frozen.Signal(syscall.SIGCONT)
}

// fillUp leaves no room on the destination's file system. While the guest runs, its
// hot pages stand for memory that it has not touched before, and so need room.
// Later they are given room, or the guest would die of its own next write.
func (c *cell) fillUp() {
	ram, err := os.OpenFile(c.ram, os.O_RDWR, 0)
	lab.Check(c.t, err)
	defer ram.Close()
	ballast, err := os.Create(c.ram + ".ballast")
	lab.Check(c.t, err)
	defer ballast.Close()
	if c.phase >= switchover {
		lab.Check(c.t, unix.Fallocate(int(ram.Fd()), 0, 0, int64(testguest.Base+lab.Restless.Hot)))
	}
	still := lab.Restless.Cold
	if c.setup.postcopy { // pages of zeros have room too
		still = c.from.Guest.Size - lab.Restless.Hot
	}
	for full := false; !full; { // the proxy takes room meanwhile
		if c.phase == laterPass {
			lab.Check(c.t, unix.Fallocate(int(ram.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, testguest.Base, int64(lab.Restless.Hot)))
		}
		if _, err := ballast.Write(make([]byte, 2*c.from.Guest.Size)); !errors.Is(err, syscall.ENOSPC) {
			c.t.Fatal("the file system does not fill up: ", err)
		}
		var info unix.Stat_t
		lab.Check(c.t, unix.Fstat(int(ram.Fd()), &info))
		full = c.phase != laterPass || info.Blocks*512 < int64(still+2*MiB)
	}
}

// makeRoom comes before the comparison of RAM, which allocates what it reads.
func (c *cell) makeRoom() {
	c.receiver.Wait()
	lab.Check(c.t, os.Remove(c.ram+".ballast"))
}
