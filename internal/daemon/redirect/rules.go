package redirect

import (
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

const (
	// leaseTime is for how long the kernel redirects without hearing from the daemon.
	leaseTime = 10 * time.Second
	// mark is on the connections that the daemon passes on.
	mark = 0x71
)

var table = &nftables.Table{Family: nftables.TableFamilyINet, Name: "qrdma"}

// rules are the content of the table. For each IP version, that reads:
//
//	chain migrations { type nat hook output priority -100
//		NEW daddr . dport @others return
//		NEW daddr @peers redirect to :PORT }
//	chain guard { type filter hook output priority 0
//		NEW daddr @guarded reject with tcp reset }
//
// NEW is a SYN to one of the ports, without the mark, and not from a privileged port, which
// neither QEMU nor libvirt uses. What has been redirected is no longer for a guarded address.
type rules struct {
	ports config.Ports
	// peers expire, and guarded do not: they are to outlive the daemon.
	peers, guarded []netip.Addr
	others         []netip.AddrPort
}

// family is what differs between IPv4 and IPv6.
type family struct {
	name         string
	protocol     byte
	offset, size uint32 // of the destination address in the header
	kind         nftables.SetDatatype
	loopback     netip.Addr
}

var families = [...]family{
	{"4", unix.NFPROTO_IPV4, 16, 4, nftables.TypeIPAddr, netip.AddrFrom4([4]byte{127, 0, 0, 1})},
	{"6", unix.NFPROTO_IPV6, 24, 16, nftables.TypeIP6Addr, netip.IPv6Loopback()},
}

func (f family) elements(addrs []netip.Addr) (elements []nftables.SetElement) {
	for _, addr := range addrs {
		if addr.Is4() == f.loopback.Is4() {
			elements = append(elements, nftables.SetElement{Key: addr.AsSlice()})
		}
	}
	return elements
}

func (f family) pairs(addrs []netip.AddrPort) (elements []nftables.SetElement) {
	for _, addr := range addrs {
		if addr.Addr().Is4() == f.loopback.Is4() { // each part of a key fills whole registers
			elements = append(elements, nftables.SetElement{Key: slices.Concat(addr.Addr().AsSlice(), be16(addr.Port()), be16(0))})
		}
	}
	return elements
}

func be16(n uint16) []byte { return binaryutil.BigEndian.PutUint16(n) }

func tcpField(register, offset, size uint32) expr.Any {
	return &expr.Payload{DestRegister: register, Base: expr.PayloadBaseTransportHeader, Offset: offset, Len: size}
}

// matches is NEW, and then the lookup of the destination in a set.
func (f family) matches(ports config.Ports, set *nftables.Set) []expr.Any {
	const sourcePort, destinationPort, flags, syn, ack, firstUnprivileged = 0, 2, 13, 0x02, 0x10, 1024
	is := func(op expr.CmpOp, data ...byte) expr.Any { return &expr.Cmp{Op: op, Register: 1, Data: data} }
	steps := []expr.Any{
		&expr.Meta{Key: expr.MetaKeyNFPROTO, Register: 1}, is(expr.CmpOpEq, f.protocol),
		&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: 1}, is(expr.CmpOpEq, unix.IPPROTO_TCP),
		tcpField(1, destinationPort, 2), is(expr.CmpOpGte, be16(ports.First)...), is(expr.CmpOpLte, be16(ports.Last)...),
		tcpField(1, flags, 1), &expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 1, Mask: []byte{syn | ack}, Xor: []byte{0}}, is(expr.CmpOpEq, syn),
		tcpField(1, sourcePort, 2), is(expr.CmpOpGte, be16(firstUnprivileged)...),
		&expr.Meta{Key: expr.MetaKeyMARK, Register: 1}, is(expr.CmpOpNeq, binaryutil.NativeEndian.PutUint32(mark)...),
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: f.offset, Len: f.size},
	}
	if set.Concatenation {
		steps = append(steps, tcpField(unix.NFT_REG32_00+f.size/4, destinationPort, 2))
	}
	return append(steps, &expr.Lookup{SourceRegister: 1, SetName: set.Name, SetID: set.ID})
}

// apply replaces the table in one transaction, which renews the leases and mends whatever has
// been flushed. to has the daemon's port for each family, or 0 if it has none.
func (r rules) apply(to [len(families)]uint16) error {
	var kernel nftables.Conn
	kernel.DelTable(kernel.AddTable(table))
	kernel.AddTable(table)
	redirect := kernel.AddChain(natChain(table))
	guard := kernel.AddChain(&nftables.Chain{
		Table: table, Name: "guard", Type: nftables.ChainTypeFilter, Hooknum: nftables.ChainHookOutput, Priority: nftables.ChainPriorityFilter,
	})
	var err error
	for i, f := range families {
		add := func(chain *nftables.Chain, set *nftables.Set, elements []nftables.SetElement, action ...expr.Any) {
			const perMessage = 512 // a netlink attribute holds 64 KiB
			set.Table, set.Name = table, set.Name+f.name
			err = errors.Join(err, kernel.AddSet(set, nil))
			for some := range slices.Chunk(elements, perMessage) {
				err = errors.Join(err, kernel.SetAddElements(set, some))
			}
			kernel.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: append(f.matches(r.ports, set), action...)})
		}
		add(guard, &nftables.Set{Name: "guarded", KeyType: f.kind}, f.elements(r.guarded), &expr.Reject{Type: unix.NFT_REJECT_TCP_RST})
		if to[i] == 0 {
			continue
		}
		add(redirect, &nftables.Set{Name: "others", KeyType: nftables.MustConcatSetType(f.kind, nftables.TypeInetService), Concatenation: true},
			f.pairs(r.others), &expr.Verdict{Kind: expr.VerdictReturn})
		add(redirect, &nftables.Set{Name: "peers", KeyType: f.kind, HasTimeout: true, Timeout: leaseTime},
			f.elements(r.peers), &expr.Immediate{Register: 1, Data: be16(to[i])}, &expr.Redir{RegisterProtoMin: 1})
	}
	if err != nil {
		return err
	}
	return explain(kernel.Flush())
}

func natChain(in *nftables.Table) *nftables.Chain {
	return &nftables.Chain{Table: in, Name: "migrations", Type: nftables.ChainTypeNAT, Hooknum: nftables.ChainHookOutput, Priority: nftables.ChainPriorityNATDest}
}

func removeTable() error {
	var kernel nftables.Conn
	kernel.DelTable(kernel.AddTable(table))
	return explain(kernel.Flush())
}

func explain(err error) error {
	if err == nil {
		return nil
	}
	err = fmt.Errorf("write the nftables table qrdma: %w", err)
	if errors.Is(err, os.ErrPermission) {
		return advice.With(err, "redirect needs CAP_NET_ADMIN")
	}
	return advice.With(err, "redirect needs Linux 5.2 or later, with the modules nft_chain_nat, nft_redir and nft_reject_inet")
}
