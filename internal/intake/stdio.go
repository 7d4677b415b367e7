package intake

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/host/proc"
)

// pipes is the connection that QEMU's exec: transport gives its command.
type pipes struct{ in, out *os.File }

func (p pipes) Read(b []byte) (int, error)  { return p.in.Read(b) }
func (p pipes) Write(b []byte) (int, error) { return p.out.Write(b) }
func (p pipes) SetDeadline(t time.Time) error {
	return errors.Join(p.in.SetDeadline(t), p.out.SetDeadline(t))
}
func (p pipes) Close() error { return errors.Join(p.in.Close(), p.out.Close()) }

// Stdio takes standard input and output as the main channel.
func Stdio(ctx context.Context) (Channel, error) {
	if _, err := unix.IoctlGetTermios(0, unix.TCGETS); err == nil {
		return Channel{}, errors.New(`standard input is a terminal; --from stdio is for QEMU's migrate "exec:..."`)
	}
	in, err := adopt(0)
	if err != nil {
		return Channel{}, err
	}
	out, err := adopt(1)
	if err != nil {
		return Channel{}, errors.Join(err, in.Close())
	}
	c := Channel{Conn: pipes{in, out}, PID: proc.QEMUAncestor()}
	defer context.AfterFunc(ctx, func() { _ = c.Conn.Close() })()
	if _ = c.identify(); ctx.Err() != nil { // what has come is judged later, however short
		return Channel{}, context.Cause(ctx)
	}
	return c, nil
}

// adopt moves a standard descriptor onto Go's poller, and leaves /dev/null in its
// place, so that closing the file is seen at the other end.
func adopt(fd int) (*os.File, error) {
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer null.Close()
	own, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 3)
	if err == nil {
		err = errors.Join(unix.SetNonblock(own, true), unix.Dup3(int(null.Fd()), fd, 0))
	}
	if err != nil {
		return nil, fmt.Errorf("take descriptor %d: %w", fd, err)
	}
	return os.NewFile(uintptr(own), "QEMU"), nil
}
