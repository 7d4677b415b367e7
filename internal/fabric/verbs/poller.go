//go:build cgo

package verbs

import (
	"errors"
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// poller waits for one of rdma-core's descriptors on Go's poller, through a
// duplicate, so that closing it unblocks the waiter and leaves the original.
type poller struct {
	file *os.File
	raw  syscall.RawConn
}

func newPoller(fd int) (*poller, error) {
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, err
	}
	duplicate, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(duplicate), "rdma")
	raw, err := file.SyscallConn()
	return &poller{file, raw}, err
}

// await calls try until it gives anything but EAGAIN.
func (p *poller) await(try func() error) error {
	var result error
	err := p.raw.Read(func(uintptr) bool {
		for result = try(); errors.Is(result, unix.EINTR); {
			result = try()
		}
		return !errors.Is(result, unix.EAGAIN)
	})
	if err != nil {
		return err
	}
	return result
}

func (p *poller) close() { _ = p.file.Close() }

// check turns the result of a call that sets errno into an error.
func check(call string, failed bool, errno error) error {
	if !failed {
		return nil
	}
	if errno == nil {
		errno = unix.EIO
	} else if errors.Is(errno, unix.EAGAIN) { // it comes before each wait, so it must be cheap
		return errno
	}
	return fmt.Errorf("%s: %w", call, errno)
}
