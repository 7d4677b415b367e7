// Package keeper lets QEMU's multifd channels outlive a source proxy that is killed.
//
// QEMU survives a main channel that breaks. If a multifd channel breaks first, it
// says "failed" long before it has cleaned up, and aborts if libvirt then turns
// multifd off; at a sync point it may deadlock instead. So a second process holds
// each of those sockets too. When the proxy dies only the main channel closes, and
// the keeper reads the others until QEMU has given up.
package keeper

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Command is the argument at which this program must call [Serve].
const Command = "keeper"

const (
	startTimeout = 30 * time.Second
	// passTimeout bounds the wait for room in the queue of a keeper that is behind.
	passTimeout = time.Second
)

// Keeper is the proxy's handle on the process. A nil one holds nothing.
type Keeper struct {
	log *slog.Logger

	mu      sync.Mutex // guards the fields below
	process *exec.Cmd  // nil if there is none
	control *os.File
	stalled bool // the last socket found no room, so the next does not wait for any
}

// Start starts the process. A migration works without one, so a failure is only logged.
func Start(log *slog.Logger) *Keeper {
	k := &Keeper{log: log}
	k.warn(k.start())
	return k
}

func (k *Keeper) warn(err error) {
	if err != nil {
		k.log.Warn("no keeper process holds a channel, so killing the proxy during a multifd migration could crash QEMU", "cause", err)
	}
}

func (k *Keeper) start() error {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return err
	}
	control, far := os.NewFile(uintptr(pair[0]), "keeper"), os.NewFile(uintptr(pair[1]), "proxy")
	// The link still leads to this program after an upgrade has replaced its file.
	// A session of its own spares the keeper what is sent to the proxy's group.
	process := &exec.Cmd{Path: "/proc/self/exe", Args: []string{os.Args[0], Command}, Stdin: far, SysProcAttr: &syscall.SysProcAttr{Setsid: true}}
	if err := errors.Join(process.Start(), far.Close()); err != nil {
		return errors.Join(err, control.Close())
	}
	k.process, k.control = process, control
	_ = control.SetReadDeadline(time.Now().Add(startTimeout))
	if _, err := control.Read(make([]byte, 1)); err != nil {
		k.stop()
		return fmt.Errorf("it has not started: %w", err)
	}
	return nil
}

// Hold gives the keeper a socket, which it drops once that is shut down both ways.
// Closing alone no longer ends the connection. Only a keeper that has died is
// replaced: ending a live one would drop all that it holds.
func (k *Keeper) Hold(socket syscall.Conn) {
	if k == nil {
		return
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	err := k.pass(socket)
	if errors.Is(err, unix.EPIPE) || errors.Is(err, unix.ECONNRESET) {
		k.stop()
		if err = k.start(); err == nil {
			err = k.pass(socket)
		}
	}
	k.warn(err)
}

// pass returns EPIPE or ECONNRESET if there is no live keeper.
func (k *Keeper) pass(socket syscall.Conn) error {
	if k.process == nil {
		return unix.EPIPE
	}
	control, err := k.control.SyscallConn()
	if err != nil {
		return err
	}
	_ = k.control.SetWriteDeadline(time.Now().Add(passTimeout))
	return withFD(socket, func(fd int) error {
		var sent error
		waited := control.Write(func(control uintptr) (done bool) {
			sent = unix.Sendmsg(int(control), []byte{0}, unix.UnixRights(fd), nil, unix.MSG_NOSIGNAL)
			return k.stalled || !errors.Is(sent, unix.EAGAIN)
		})
		k.stalled = errors.Is(sent, unix.EAGAIN)
		return cmp.Or(waited, sent)
	})
}

func withFD(conn syscall.Conn, do func(fd int) error) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	var result error
	err = raw.Control(func(fd uintptr) { result = do(int(fd)) })
	return errors.Join(err, result)
}

// Close ends the process. It comes after the last Hold.
func (k *Keeper) Close() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.stop()
}

func (k *Keeper) stop() {
	if k.process != nil {
		_ = k.process.Process.Kill()
		_ = k.process.Wait()
		_ = k.control.Close()
		k.process, k.control = nil, nil
	}
}
