package redirect

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/host/proc"
)

// arrivalTime has room for the socket's own next SYN, in case the one that was resent is lost.
const arrivalTime = 5 * time.Second

// Attempt is a connection whose SYN the kernel has dropped. It stays so until Pass, Carry or Refuse.
type Attempt struct {
	// Dialled has a zone if it is link-local.
	Dialled netip.AddrPort
	From    netip.AddrPort
	User    uint32
	// Socket is 0 if the process has given up, or if this is a late copy of a SYN that has been answered.
	Socket proc.Socket

	syn      packet
	redirect *Redirect
}

// flow names a connection.
type flow struct{ from, to netip.AddrPort }

// Conn is an attempt that has come to the daemon. Its local address is the one that was dialled.
type Conn struct {
	*net.TCPConn
	socket proc.Socket
}

// FarEnd is for [proc.FarEndOf].
func (c *Conn) FarEnd() proc.Socket { return c.socket }

func (r *Redirect) newAttempt(syn packet) *Attempt {
	a := &Attempt{Dialled: syn.to, From: syn.from, User: syn.user, Socket: proc.Connecting(syn.from, syn.to, syn.device), syn: syn, redirect: r}
	if addr := syn.to.Addr(); addr.Is6() && addr.IsLinkLocalUnicast() {
		a.Dialled = netip.AddrPortFrom(addr.WithZone(fmt.Sprint(syn.device)), syn.to.Port())
	}
	return a
}

// Pass lets the connection go on as if there were no daemon. The guard still applies to it.
func (a *Attempt) Pass() {
	defer a.redirect.forget(a)
	syn := a.syn
	err := a.redirect.transact(func(b *batch) {
		b.note(b.SetAddElements(familyOf(syn.to.Addr()).flowSet(passedSet, passTime), []nftables.SetElement{{Key: syn.key()}}))
	})
	// What the daemon sends is root's to the host's firewall, so another user's SYN must come from its own socket.
	if err == nil && syn.user == 0 && a.Socket != 0 {
		_ = syn.resend(syn.mark, syn.device) // if this fails, the socket's own next SYN passes
	}
}

// Carry makes the daemon the other end of the connection, which owner must hold.
// After an error, the attempt is still held.
//
// No other connection to the same address is answered until take has returned. So take
// gets a migration's channels in the order in which QEMU has made them, as from a listener.
func (a *Attempt) Carry(ctx context.Context, owner proc.PID, take func(*Conn)) error {
	r := a.redirect
	arrival, done, err := r.expect(ctx, a.syn.to)
	if err != nil {
		return err
	}
	defer done()
	if err := r.mend(); err != nil {
		return err
	}
	setMark := func(value uint32) error {
		return owner.WithSocket(a.Socket, func(fd int) error { return mark(fd, value) })
	}
	if err := setMark(Mark); err != nil {
		return fmt.Errorf("mark the migration's socket: %w", err)
	}
	_ = a.syn.resend(Mark, 0) // if this fails, the socket's own next SYN arrives
	select {
	case conn := <-arrival:
		r.forget(a)
		take(&Conn{conn, a.Socket})
		return nil
	case <-ctx.Done():
		err = context.Cause(ctx)
	case <-time.After(arrivalTime):
		err = noWay(a.syn.to)
	}
	// A socket that has connected meanwhile has the daemon as its other end, so it must keep its mark.
	_ = owner.WithSocket(a.Socket, func(fd int) error {
		if isConnecting(fd) {
			return mark(fd, a.syn.mark)
		}
		return nil
	})
	return err
}

// Refuse fails the attempt, unless it has been answered, and says whether it has done so.
func (a *Attempt) Refuse(owner proc.PID) (refused bool) {
	defer a.redirect.forget(a)
	return owner.WithSocket(a.Socket, func(fd int) error {
		if !isConnecting(fd) {
			return errors.New("it has been answered")
		}
		return unix.Shutdown(fd, unix.SHUT_RDWR)
	}) == nil
}

func isConnecting(fd int) bool {
	info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	return err == nil && info.State == unix.BPF_TCP_SYN_SENT
}

// expect returns the next connection that comes to the daemon for an address. A masquerade can change
// a connection's source, so only one at a time is expected for each address.
func (r *Redirect) expect(ctx context.Context, dialled netip.AddrPort) (arrival chan *net.TCPConn, done func(), err error) {
	r.state.Lock()
	defer r.state.Unlock()
	if err := r.state.Await(ctx, func() bool { return r.expected[dialled] == nil }); err != nil {
		return nil, nil, err
	}
	arrival = make(chan *net.TCPConn, 1)
	r.expected[dialled] = arrival
	return arrival, func() {
		r.state.Update(func() { delete(r.expected, dialled) })
		if len(arrival) > 0 {
			_ = (<-arrival).Close()
		}
	}, nil
}

// accept closes what nobody expects: a probe, or a connection to the listener's own address.
func (r *Redirect) accept(listener *net.TCPListener) {
	for {
		conn, err := listener.AcceptTCP()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			r.Log.Error("cannot take a redirected connection", "cause", err)
			time.Sleep(100 * time.Millisecond) // descriptors may come free
			continue
		}
		local := conn.LocalAddr().(*net.TCPAddr).AddrPort()
		r.state.Lock()
		select {
		case r.expected[netip.AddrPortFrom(local.Addr().Unmap().WithZone(""), local.Port())] <- conn:
		default:
			_ = conn.Close()
		}
		r.state.Unlock()
	}
}
