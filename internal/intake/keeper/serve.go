package keeper

import (
	"errors"
	"io"
	"os"
	"os/signal"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	control = 0 // standard input leads to the proxy
	// drainTimeout is ample for QEMU to notice that its main channel is closed.
	drainTimeout = 10 * time.Second
)

// Serve is the keeper process. It returns when the proxy has gone, and QEMU has
// closed what was held.
func Serve() error {
	// A service manager sends these to all of a unit's processes.
	signal.Ignore(unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM)
	// The name is out of the way of pkill qrdma-proxy. A process that dumps no core may
	// write its main thread's comm, whereas /proc/self/comm is root's.
	self, _ := os.Readlink("/proc/self")
	_ = os.WriteFile("/proc/self/task/"+self+"/comm", []byte("qrdma-keeper"), 0)
	if err := unix.Send(control, []byte{0}, 0); err != nil {
		return errors.New("only the proxy itself starts a keeper")
	}
	held, err := hold()
	var readers sync.WaitGroup
	for _, socket := range held {
		readers.Go(func() {
			file := os.NewFile(uintptr(socket.Fd), "QEMU")
			defer file.Close()
			_ = file.SetDeadline(time.Now().Add(drainTimeout))
			_, _ = io.Copy(io.Discard, file)
		})
	}
	readers.Wait()
	return err
}

// hold returns the sockets that are open when the proxy goes. Until then they stay
// off Go's poller, which would wake this process for each of QEMU's writes.
func hold() ([]unix.PollFd, error) {
	all := []unix.PollFd{{Fd: control, Events: unix.POLLIN}}
	for {
		if _, err := unix.Poll(all, -1); errors.Is(err, unix.EINTR) {
			continue
		} else if err != nil {
			return all[1:], err
		}
		all = slices.DeleteFunc(all, func(p unix.PollFd) bool {
			ended := p.Fd != control && p.Revents != 0
			if ended {
				_ = unix.Close(int(p.Fd))
			}
			return ended
		})
		if all[0].Revents == 0 {
			continue
		}
		rights := make([]byte, unix.CmsgSpace(4))
		n, size, _, _, err := unix.Recvmsg(control, make([]byte, 1), rights, 0)
		if n <= 0 {
			return all[1:], err
		}
		messages, _ := unix.ParseSocketControlMessage(rights[:size])
		for _, message := range messages {
			sockets, _ := unix.ParseUnixRights(&message)
			for _, fd := range sockets {
				all = append(all, unix.PollFd{Fd: int32(fd)})
			}
		}
	}
}
