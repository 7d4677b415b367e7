// Package redirect gives the daemon the connections of this host's migrations, and no others.
//
// The kernel drops the SYN of a connection that may be a migration's, and tells the daemon. The daemon
// finds out whose it is, and then either lets it pass untouched or takes it by marking its socket.
//
//	rules.go     the nftables table
//	guard.go     its part that resets a migration in the clear, with or without a daemon
//	packets.go   the packets that the table tells of
//	attempt.go   a connection that is held, and its ways on
//	route.go     how a marked socket's packets come to the daemon
//	probe.go     the proof that they do
package redirect

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"reflect"
	"slices"
	"sync"
	"time"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/intake"
	"github.com/qrdma/qrdma-proxy/internal/notify"
)

const renewInterval = leaseTime / 3

// Refusal is a connection that the guard has reset.
type Refusal struct {
	From, To netip.AddrPort
	// Incoming means that another host had made it.
	Incoming bool
}

// Handlers are told what the kernel has done.
type Handlers struct {
	// Held must have each attempt passed, carried or refused. It has a goroutine of its own.
	Held func(context.Context, *Attempt)
	// Refused must not block.
	Refused func(Refusal)
	Log     *slog.Logger
}

// Redirect keeps the rules in force.
type Redirect struct {
	Handlers
	// Missed is how many connections the guard had reset while no daemon ran.
	Missed uint64

	listeners       []*net.TCPListener
	packets, events *netlink.Conn
	stop            context.CancelFunc
	workers         sync.WaitGroup

	writing sync.Mutex // guards the next four
	kernel  *nftables.Conn
	rules   Rules
	users   Users
	stale   bool // the kernel may have other rules

	state    notify.Cond // guards the fields below
	held     map[flow]bool
	expected map[netip.AddrPort]chan *net.TCPConn
}

// Start returns once the rules are in force.
func Start(rules Rules, handlers Handlers) (*Redirect, error) {
	r := &Redirect{Handlers: handlers, rules: rules, stale: true, held: map[flow]bool{}, expected: map[netip.AddrPort]chan *net.TCPConn{}}
	if err := r.open(); err != nil {
		r.close()
		return nil, err
	}
	ctx, stop := context.WithCancel(context.Background())
	r.stop = stop
	for _, listener := range r.listeners {
		r.workers.Go(func() { r.accept(listener) })
	}
	r.workers.Go(func() { receive(ctx, r.packets, func(m netlink.Message) { r.handle(ctx, m) }) })
	r.workers.Go(func() { receive(ctx, r.events, r.notice) })
	r.workers.Go(func() { r.tend(ctx) })
	return r, nil
}

func (r *Redirect) open() (err error) {
	for i, f := range families {
		listener, failure := f.listen()
		if failure != nil { // the host may lack one of the two IP versions
			err = failure
			continue
		}
		if r.rules.Narrow {
			intake.Narrow(listener)
		}
		r.listeners = append(r.listeners, listener)
		r.rules.listeners[i] = listener.Addr().(*net.TCPAddr).AddrPort().Port()
	}
	if len(r.listeners) == 0 {
		return fmt.Errorf("redirect: %w", err)
	}
	if r.packets, err = openLog(); err != nil {
		return err
	}
	if r.events, err = netlink.Dial(unix.NETLINK_NETFILTER, &netlink.Config{Groups: 1 << (unix.NFNLGRP_NFTABLES - 1)}); err != nil {
		return fmt.Errorf("follow the rule set: %w", err)
	}
	if r.kernel, err = connect(); err != nil {
		return fmt.Errorf("reach nftables: %w", err)
	}
	r.Missed = takeRefusals(r.kernel)
	return r.mend()
}

// receive calls handle for each message, and with an empty one if some were lost.
func receive(ctx context.Context, conn *netlink.Conn, handle func(netlink.Message)) {
	for ctx.Err() == nil {
		messages, err := conn.Receive()
		if errors.Is(err, unix.ENOBUFS) {
			messages = []netlink.Message{{}}
		} else if err != nil {
			_ = notify.Sleep(ctx, 100*time.Millisecond)
		}
		for _, message := range messages {
			handle(message)
		}
	}
}

// handle takes a packet. A SYN that is lost on its way here comes again.
func (r *Redirect) handle(ctx context.Context, message netlink.Message) {
	p, valid := parsePacket(message)
	switch {
	case valid && p.prefix == refusedPrefix:
		r.writing.Lock()
		takeRefusals(r.kernel) // the counter keeps only those that no daemon has heard of
		r.writing.Unlock()
		r.Refused(Refusal{p.from, p.to, p.incoming})
	case valid && p.prefix == heldPrefix:
		r.state.Lock()
		again := r.held[flow{p.from, p.to}]
		r.held[flow{p.from, p.to}] = true
		r.state.Unlock()
		if !again {
			r.workers.Go(func() { r.Held(ctx, r.newAttempt(p)) })
		}
	}
}

func (r *Redirect) forget(a *Attempt) {
	r.state.Update(func() { delete(r.held, flow{a.syn.from, a.syn.to}) })
}

// notice puts the table back at once when somebody flushes the rule set.
func (r *Redirect) notice(event netlink.Message) {
	switch event.Header.Type {
	case 0, unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_DELTABLE, unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_DELRULE:
		r.writing.Lock()
		defer r.writing.Unlock()
		if !inForce(r.kernel) {
			_ = r.write() // tend tries again, and tells of a failure
		}
	}
}

func (r *Redirect) tend(ctx context.Context) {
	failing := false
	for notify.Tick(ctx, renewInterval) == nil {
		err := r.mend()
		if err != nil && !failing {
			r.Log.Error("cannot renew the redirect", "cause", err)
		}
		failing = err != nil
	}
}

// mend puts back whatever has been removed, and renews the leases.
func (r *Redirect) mend() error {
	r.writing.Lock()
	defer r.writing.Unlock()
	for i, f := range families {
		if r.rules.listeners[i] == 0 {
			continue
		}
		if err := f.addRoute(); err != nil {
			return err
		}
	}
	return r.write()
}

// write renews the leases, and writes the rules too unless they are in force. The caller holds writing.
func (r *Redirect) write() error {
	users := slices.Compact(slices.Sorted(slices.Values(slices.Concat(r.rules.Users, r.users.OfDomains))))
	b := &batch{Conn: r.kernel}
	if r.stale || !inForce(r.kernel) {
		r.rules.write(b)
	}
	b.setUsers(userSet(usersSet, 0), users)
	b.setUsers(userSet(onPortsSet, leaseTime), users)
	b.setUsers(userSet(onAllPortsSet, leaseTime), r.users.Migrating)
	if r.rules.Guard {
		b.setUsers(userSet(splitSet, 0), r.users.Splitting)
	}
	err := b.commit()
	r.stale = err != nil
	return err
}

func (r *Redirect) transact(fill func(*batch)) error {
	r.writing.Lock()
	defer r.writing.Unlock()
	b := &batch{Conn: r.kernel}
	fill(b)
	return b.commit()
}

// Configure returns once other rules are in force.
func (r *Redirect) Configure(rules Rules) error {
	r.writing.Lock()
	defer r.writing.Unlock()
	rules.listeners = r.rules.listeners
	r.rules, r.stale = rules, true
	return r.write()
}

// Users are those whose connections matter just now. Each list is sorted, and names a user once.
type Users struct {
	// OfDomains are those as whom QEMUs run.
	OfDomains []uint32
	// Migrating may be about to connect for a migration. They are held on all ports, since it may be given any.
	Migrating []uint32
	// Splitting may have to connect for a postcopy recovery. Without a daemon, they are refused the migration ports.
	Splitting []uint32
}

// Follow returns once the rules apply to other users.
func (r *Redirect) Follow(users Users) {
	r.writing.Lock()
	defer r.writing.Unlock()
	if !reflect.DeepEqual(users, r.users) {
		r.users = users
		_ = r.write() // tend tries again, and tells of a failure
	}
}

// Close leaves the guard in force, if there is one, and nothing else.
func (r *Redirect) Close() error {
	r.stop()
	for _, conn := range []*netlink.Conn{r.packets, r.events} {
		_ = conn.SetReadDeadline(time.Now())
	}
	for _, listener := range r.listeners {
		_ = listener.Close()
	}
	r.workers.Wait()
	defer r.close()
	if !r.rules.Guard {
		return Lift()
	}
	removeRoutes()
	return r.transact(func(b *batch) {
		b.FlushSet(userSet(onPortsSet, leaseTime))
		b.FlushSet(userSet(onAllPortsSet, leaseTime))
	})
}

func (r *Redirect) close() {
	for _, listener := range r.listeners {
		_ = listener.Close()
	}
	for _, conn := range []*netlink.Conn{r.packets, r.events} {
		if conn != nil {
			_ = conn.Close()
		}
	}
	if r.kernel != nil {
		_ = r.kernel.CloseLasting()
	}
}
