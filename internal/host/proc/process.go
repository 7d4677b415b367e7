package proc

import (
	"errors"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// Process is a handle on one process, which a later one with its number cannot take
// over. A nil one is a process that is not known, and so is never seen to die.
type Process struct {
	pid    PID
	pidfd  int
	isQEMU bool

	// When the main thread was first seen waiting for a lock, and how often it had run by then.
	waitingSince time.Time
	switches     uint64
}

// Open returns a handle on the process, or nil if that cannot be had.
func (p PID) Open() *Process {
	pidfd, err := unix.PidfdOpen(int(p), 0)
	if err != nil {
		return nil
	}
	return &Process{pid: p, pidfd: pidfd, isQEMU: p.IsQEMU()}
}

// IsQEMU is [PID.IsQEMU] as of when the handle was opened, so it holds after the process has exited.
func (p *Process) IsQEMU() bool { return p != nil && p.isQEMU }

// Close lets go of the process.
func (p *Process) Close() {
	if p != nil {
		_ = unix.Close(p.pidfd)
	}
}

// Died says whether the process has exited or has begun to. So it is true by the time
// that its death closes its sockets, which is before the pidfd says so.
func (p *Process) Died() bool {
	const exiting = 0x4 // PF_EXITING
	if p == nil {
		return false
	}
	stat, err := p.pid.proc().Stat()
	return p.exited() || err == nil && stat.Flags&exiting != 0
}

// exited is true before the process's number can be given to another.
func (p *Process) exited() bool {
	for {
		ready, err := unix.Poll([]unix.PollFd{{Fd: int32(p.pidfd), Events: unix.POLLIN}}, 0)
		if !errors.Is(err, unix.EINTR) {
			return ready != 0
		}
	}
}

// Blocked returns for how long the calls so far have found QEMU's main loop waiting for
// one lock. The guest's devices stand still meanwhile. One goroutine may call it.
func (p *Process) Blocked() time.Duration {
	if p == nil {
		return 0
	}
	waitsIn, _ := p.pid.proc().Wchan()
	status, _ := p.pid.proc().NewStatus()
	if !strings.Contains(waitsIn, "futex") || status.TotalCtxtSwitches() != p.switches {
		p.waitingSince, p.switches = time.Now(), status.TotalCtxtSwitches()
	}
	return time.Since(p.waitingSince)
}

// Duplicate returns a copy of one of the process's descriptors.
func (p *Process) Duplicate(fd int) (int, error) {
	if p == nil {
		return 0, unix.ESRCH
	}
	return unix.PidfdGetfd(p.pidfd, fd, 0)
}
