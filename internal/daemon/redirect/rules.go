package redirect

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/advice"
	"github.com/qrdma/qrdma-proxy/internal/config"
)

// The table reads as follows, with a set of flows for each IP version.
//
//	output      to another host: jump to outgoing for @users
//	outgoing    the guard's rules; on a SYN that is not in @passed, jump to hold
//	hold        log and drop, for @on_ports to a migration port, and for @on_all_ports to any;
//	            failing that, the guard refuses @split a migration port
//	input       from another host to a migration port, unless another user listens there: the guard's rules
//
// The daemon must keep renewing @on_ports and @on_all_ports, so nothing is held for long without it.
// guard.go has the guard's rules, which need no daemon, and route.go those for a carried connection.

const (
	// Mark is on the packets of each connection that the daemon carries.
	Mark = 0x71
	// leaseTime is for how long the kernel holds connections without hearing from the daemon.
	leaseTime = 6 * time.Second
	// passTime is longer than TCP keeps sending one SYN, by default.
	passTime = 150 * time.Second
	// first is ahead of connection tracking, NAT and the host's filters, so that none of them can hide a packet.
	first = -450
	// last is behind them.
	last = 450

	maxFlows      = 1 << 16
	deleteElement = 2 // NFT_DYNSET_OP_DELETE
	loopbackIndex = 1
	outputChain   = "output"
	usersSet      = "users"
	onPortsSet    = "on_ports"
	onAllPortsSet = "on_all_ports"
	splitSet      = "split"
	passedSet     = "passed"
)

var table = &nftables.Table{Family: nftables.TableFamilyINet, Name: "qrdma"}

// family is what differs between IPv4 and IPv6.
type family struct {
	name     string
	protocol byte
	// source and destination are the offsets of the addresses in the header.
	source, destination uint32
	kind                nftables.SetDatatype
	loopback            netip.Addr
}

var families = [...]family{
	{"4", unix.NFPROTO_IPV4, 12, 16, nftables.TypeIPAddr, netip.AddrFrom4([4]byte{127, 0, 0, 1})},
	{"6", unix.NFPROTO_IPV6, 8, 24, nftables.TypeIP6Addr, netip.IPv6Loopback()},
}

func familyOf(addr netip.Addr) family {
	if addr.Is4() {
		return families[0]
	}
	return families[1]
}

// Rules are what the table is made from.
type Rules struct {
	// Ports are those for migrations.
	Ports config.Ports
	// Dedicated means that any user's QEMU may use those, and name its disks as it likes. The guard
	// then watches them for all users, and for any NBD export.
	Dedicated bool
	// Narrow is as for [intake.Narrow]. It counts only at the start.
	Narrow bool
	// Users are root and those as whom QEMUs run. No other user's connection is held.
	Users []uint32
	// Guard resets each migration that would cross the network in the clear.
	Guard bool
	// Idle holds no connection, and only keeps those that are carried already on their way.
	Idle bool

	// listeners has the daemon's port for each family, or 0 if it has none.
	listeners [len(families)]uint16
}

// steps are part of a rule.
type steps = []expr.Any

func be16(n uint16) []byte   { return binary.BigEndian.AppendUint16(nil, n) }
func native(n uint32) []byte { return binary.NativeEndian.AppendUint32(nil, n) }

func compare(op expr.CmpOp, data ...byte) expr.Any { return &expr.Cmp{Op: op, Register: 1, Data: data} }

func meta(key expr.MetaKey, op expr.CmpOp, data ...byte) steps {
	return steps{&expr.Meta{Key: key, Register: 1}, compare(op, data...)}
}

func tcpField(register, offset, size uint32) expr.Any {
	return &expr.Payload{DestRegister: register, Base: expr.PayloadBaseTransportHeader, Offset: offset, Len: size}
}

// tcpBits compares some bits of one byte of the TCP header.
func tcpBits(offset uint32, mask byte, op expr.CmpOp, value byte) steps {
	return steps{
		tcpField(1, offset, 1),
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 1, Mask: []byte{mask}, Xor: []byte{0}},
		compare(op, value),
	}
}

// The offsets in a TCP header, and its flags.
const (
	sourcePort, destinationPort, dataOffset, tcpFlags, tcpChecksum = 0, 2, 12, 13, 16
	fin, syn, rst, ack                                             = 0x01, 0x02, 0x04, 0x10
)

var (
	isTCP        = meta(expr.MetaKeyL4PROTO, expr.CmpOpEq, unix.IPPROTO_TCP)
	isSYN        = slices.Concat(isTCP, tcpBits(tcpFlags, syn|ack, expr.CmpOpEq, syn))
	isSYNACK     = slices.Concat(isTCP, tcpBits(tcpFlags, syn|ack, expr.CmpOpEq, syn|ack))
	isMarked     = meta(expr.MetaKeyMARK, expr.CmpOpEq, native(Mark)...)
	toLoopback   = meta(expr.MetaKeyOIF, expr.CmpOpEq, native(loopbackIndex)...)
	fromLoopback = meta(expr.MetaKeyIIF, expr.CmpOpEq, native(loopbackIndex)...)
	accept       = steps{&expr.Verdict{Kind: expr.VerdictAccept}}
	drop         = steps{&expr.Verdict{Kind: expr.VerdictDrop}}
)

func jump(to *nftables.Chain) steps {
	return steps{&expr.Verdict{Kind: expr.VerdictJump, Chain: to.Name}}
}

func toPorts(ports config.Ports) steps {
	return slices.Concat(isTCP, steps{tcpField(1, destinationPort, 2), compare(expr.CmpOpGte, be16(ports.First)...), compare(expr.CmpOpLte, be16(ports.Last)...)})
}

func lookUp(set *nftables.Set, absent bool) expr.Any {
	return &expr.Lookup{SourceRegister: 1, SetName: set.Name, SetID: set.ID, Invert: absent}
}

// userIn does not match a packet that has no process's socket, whichever way absent is.
func userIn(set *nftables.Set, absent bool) steps {
	return steps{&expr.Meta{Key: expr.MetaKeySKUID, Register: 1}, lookUp(set, absent)}
}

// tell copies the packet to the daemon.
func tell(kind string) steps {
	return steps{&expr.Log{Key: 1<<unix.NFTA_LOG_GROUP | 1<<unix.NFTA_LOG_PREFIX, Group: logGroup, Data: []byte(kind)}}
}

func (f family) matches() steps { return meta(expr.MetaKeyNFPROTO, expr.CmpOpEq, f.protocol) }

// flow loads the key of a set of flows. Each part fills whole registers.
func (f family) flow() steps { return f.loadKey(f.source, f.destination, sourcePort, destinationPort) }

// answeredFlow loads the key of the flow in the other direction.
func (f family) answeredFlow() steps {
	return f.loadKey(f.destination, f.source, destinationPort, sourcePort)
}

func (f family) loadKey(from, to, fromPort, toPort uint32) steps {
	words := f.kind.Bytes / 4
	address := func(register, offset uint32) expr.Any {
		return &expr.Payload{DestRegister: register, Base: expr.PayloadBaseNetworkHeader, Offset: offset, Len: f.kind.Bytes}
	}
	return slices.Concat(f.matches(), isTCP, steps{
		address(1, from),
		address(unix.NFT_REG32_00+words, to),
		tcpField(unix.NFT_REG32_00+2*words, fromPort, 2),
		tcpField(unix.NFT_REG32_00+2*words+1, toPort, 2),
	})
}

// key is what [family.flow] loads for a packet.
func (p packet) key() []byte {
	return slices.Concat(p.from.Addr().AsSlice(), p.to.Addr().AsSlice(), be16(p.from.Port()), be16(0), be16(p.to.Port()), be16(0))
}

func (f family) isIn(flows *nftables.Set, absent bool) steps {
	return append(f.flow(), lookUp(flows, absent))
}

func (f family) flowSet(name string, timeout time.Duration) *nftables.Set {
	return &nftables.Set{
		Table: table, Name: name + f.name, HasTimeout: true, Timeout: timeout,
		KeyType: nftables.MustConcatSetType(f.kind, f.kind, nftables.TypeInetService, nftables.TypeInetService),
	}
}

// changingSet is a set of flows that the rules themselves fill.
func (f family) changingSet(name string, timeout time.Duration) *nftables.Set {
	set := f.flowSet(name, timeout)
	set.Dynamic, set.Size = true, maxFlows
	return set
}

func (f family) change(set *nftables.Set, operation uint32) steps {
	return append(f.flow(), changeKey(set, operation))
}

func changeKey(set *nftables.Set, operation uint32) expr.Any {
	return &expr.Dynset{SrcRegKey: 1, SetName: set.Name, SetID: set.ID, Operation: operation}
}

func userSet(name string, timeout time.Duration) *nftables.Set {
	return &nftables.Set{Table: table, Name: name, KeyType: nftables.TypeUID, KeyByteOrder: binaryutil.NativeEndian, HasTimeout: timeout > 0, Timeout: timeout}
}

// batch is one transaction.
type batch struct {
	*nftables.Conn
	err error
}

func (b *batch) note(err error) { b.err = errors.Join(b.err, err) }

func (b *batch) set(set *nftables.Set) *nftables.Set {
	b.note(b.AddSet(set, nil))
	return set
}

func (b *batch) setUsers(set *nftables.Set, users []uint32) {
	b.FlushSet(set)
	for _, uid := range users {
		b.note(b.SetAddElements(set, []nftables.SetElement{{Key: native(uid)}}))
	}
}

func (b *batch) chain(name string) *nftables.Chain {
	return b.AddChain(&nftables.Chain{Table: table, Name: name})
}

func (b *batch) hook(name string, at *nftables.ChainHook, priority nftables.ChainPriority) *nftables.Chain {
	return b.AddChain(&nftables.Chain{Table: table, Name: name, Type: nftables.ChainTypeFilter, Hooknum: at, Priority: &priority})
}

func (b *batch) rule(chain *nftables.Chain, parts ...steps) {
	b.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: slices.Concat(parts...)})
}

func (b *batch) commit() error {
	b.note(b.Flush())
	if b.err == nil {
		return nil
	}
	err := fmt.Errorf("write the nftables table %s: %w", table.Name, b.err)
	if errors.Is(err, os.ErrPermission) {
		return advice.With(err, "redirect needs CAP_NET_ADMIN")
	}
	return advice.With(err, "redirect needs Linux 5.4 or later, with the modules nft_tproxy, nft_log, nfnetlink_log and nft_reject_inet")
}

// write replaces the rules. It keeps the sets of flows, so the guard does not lose sight of a connection that is opening.
func (r Rules) write(b *batch) {
	b.FlushTable(b.AddTable(table))
	users := b.set(userSet(usersSet, 0))
	b.setUsers(users, r.Users)

	outgoing, output := b.chain("outgoing"), b.hook(outputChain, nftables.ChainHookOutput, first)
	r.writeRouting(b, output)
	b.rule(output, toLoopback, accept)
	b.rule(output, isTCP, userIn(users, false), jump(outgoing))
	if r.Dedicated {
		b.rule(output, toPorts(r.Ports), userIn(users, true), jump(outgoing))
	}

	hold := b.chain("hold")
	b.rule(hold, userIn(b.set(userSet(onPortsSet, leaseTime)), false), toPorts(r.Ports), tell(heldPrefix), drop)
	b.rule(hold, userIn(b.set(userSet(onAllPortsSet, leaseTime)), false), tell(heldPrefix), drop)
	if r.Guard {
		r.writeGuard(b, output, outgoing, hold, users)
	}

	for _, f := range families {
		passed := b.set(f.flowSet(passedSet, passTime))
		if !r.Idle {
			b.rule(outgoing, isSYN, f.isIn(passed, true), jump(hold))
		}
	}
}

// connect opens a connection to nftables that has room for the whole table and its echo.
func connect() (*nftables.Conn, error) {
	return nftables.New(nftables.AsLasting(), nftables.WithSockOptions(widen))
}

// once commits one transaction.
func once(fill func(*batch)) error {
	kernel, err := connect()
	if err != nil {
		return fmt.Errorf("reach nftables: %w", err)
	}
	defer kernel.CloseLasting() //nolint:errcheck // the transaction's result is known by then
	b := &batch{Conn: kernel}
	fill(b)
	return b.commit()
}

// Lift removes all that the redirect has put into the kernel.
func Lift() error {
	removeRoutes()
	return once(func(b *batch) { b.DelTable(b.AddTable(table)) })
}

// inForce says whether the table is there, and has not been flushed.
func inForce(kernel *nftables.Conn) bool { return hasRules(kernel, outputChain) }

func hasRules(kernel *nftables.Conn, chain string) bool {
	rules, err := kernel.GetRules(table, &nftables.Chain{Table: table, Name: chain})
	return err == nil && len(rules) > 0
}
