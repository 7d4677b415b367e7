package redirect

import (
	"encoding/binary"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// The guard knows a migration by the first bytes of its connections, and resets those that are in
// the clear before any page or sector has been sent. So it needs no daemon and no list of peers,
// holds for any address and port, and spares other programs' connections and QEMU's own TLS.
//
// It looks at a connection only from its SYN until its first large segment. Otherwise a guest could
// write such bytes to a network disk, and have that disk's connection reset.

const (
	// openingTime is for how long a connection may stay silent and still be looked at.
	openingTime = 15 * time.Minute
	// largePacket is more than any message of NBD's handshake with its IP and TCP headers, and less than a sector.
	largePacket = 416

	refuseChain     = "refuse"
	refusalsCounter = "refusals"
)

// text is some bytes at an offset in a segment's payload.
type text struct {
	offset uint32
	bytes  string
}

// These are the segments by which a migration's connections are known.
var (
	// resetSignatures are of the connections whose end makes QEMU give a migration up.
	resetSignatures = [][]text{
		{{0, "QEVM\x00\x00\x00\x03"}},        // the main channel: its magic and version
		{{0, "\x00\x00\x00"}, {4, "drive-"}}, // a disk: the length and name under which libvirt and Proxmox export it
		{{0, "IHAVEOPT"}, {20, "drive-"}},    // the same, in one segment with the header of its NBD option
	}
	// An NBD client that uses TLS has begun that before it asks for an export.
	exportSignature = []text{{0, "IHAVEOPT\x00\x00\x00\x07"}}
	// A multifd channel is stalled after its greeting, and ends with the main one. QEMU can deadlock or abort
	// if it breaks first, and the destination's monitor blocks if the greeting does not come.
	multifdSignature = []text{{0, "\x11\x22\x33\x44\x00\x00\x00\x01"}}
	// A postcopy recovery begins by asking for a bitmap. It is stalled too, since QEMU 7.2 cannot resume
	// again once that connection has broken. @split refuses most before they connect.
	recoverySignature = []text{{0, "\x08\x00\x0a\x00"}}
)

// startsWith matches a segment whose header has so many words.
func startsWith(words uint32, signature []text) steps {
	matches := slices.Concat(isTCP, tcpBits(dataOffset, 0xf0, expr.CmpOpEq, byte(words<<4)))
	for _, t := range signature {
		matches = append(matches, tcpField(1, 4*words+t.offset, uint32(len(t.bytes))), compare(expr.CmpOpEq, []byte(t.bytes)...))
	}
	return matches
}

// LoadGuard puts the guard in force without a daemon. It leaves one alone that is in force, since that may be a daemon's.
func LoadGuard(rules Rules) error {
	if hasRules(new(nftables.Conn), refuseChain) {
		return nil
	}
	rules.Guard = true
	return once(rules.write)
}

// writeGuard guards both directions, since either host may be the one that requires encryption.
func (r Rules) writeGuard(b *batch, output, outgoing, hold *nftables.Chain, users *nftables.Set) {
	reset := steps{&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}}
	b.AddObj(&nftables.CounterObj{Table: table, Name: refusalsCounter})
	refuse := b.chain(refuseChain)
	b.rule(refuse, isTCP, steps{&expr.Objref{Type: int(nftables.ObjTypeCounter), Name: refusalsCounter}}, tell(refusedPrefix), reset)
	b.rule(hold, userIn(b.set(userSet(splitSet, 0)), false), toPorts(r.Ports), jump(refuse))

	// Before Linux 5.16, a rule cannot address a segment's payload but by the length of its header.
	const leastWords, mostWords, multifdGreeting = 5, 15, 64
	inspect, greeting := b.chain("inspect"), b.chain("greeting")
	for words := uint32(leastWords); words <= mostWords; words++ {
		for _, signature := range resetSignatures {
			b.rule(inspect, startsWith(words, signature), jump(refuse))
		}
		if r.Dedicated {
			b.rule(inspect, toPorts(r.Ports), startsWith(words, exportSignature), jump(refuse))
		}
		b.rule(inspect, startsWith(words, recoverySignature), drop)
		b.rule(inspect, startsWith(words, multifdSignature), reaches(4*words+multifdGreeting), drop)
		b.rule(inspect, startsWith(words, multifdSignature), jump(greeting))
	}

	closed := b.chain("closed")
	b.rule(closed, userIn(users, false), steps{&expr.Verdict{Kind: expr.VerdictReturn}})
	b.rule(closed, isTCP, reset)

	incoming, input := b.chain("incoming"), b.hook("input", nftables.ChainHookInput, first)
	b.rule(input, fromLoopback, accept)
	b.rule(input, toPorts(r.Ports), jump(incoming))
	if !r.Dedicated {
		b.rule(incoming, userIn(users, true), accept)
	}

	for _, f := range families {
		stalled := b.set(f.changingSet("stalled", openingTime))
		b.rule(greeting, f.change(stalled, unix.NFT_DYNSET_OP_UPDATE), accept)
		// watch has the flows whose SYN comes by one chain inspected in another. Each direction has
		// a set of its own, so that other hosts cannot fill the one for this host's connections.
		watch := func(syns, segments *nftables.Chain) *nftables.Set {
			opening := b.set(f.changingSet(syns.Name, openingTime))
			watched := b.chain(opening.Name)
			b.rule(syns, isSYN, f.change(stalled, deleteElement))
			b.rule(syns, isSYN, f.change(opening, unix.NFT_DYNSET_OP_UPDATE))
			b.rule(segments, f.isIn(opening, false), jump(watched))
			b.rule(watched, jump(inspect))
			b.rule(watched, f.isIn(stalled, false), tcpBits(tcpFlags, rst, expr.CmpOpEq, 0), drop)
			b.rule(watched, isTCP, tcpBits(tcpFlags, fin|rst, expr.CmpOpNeq, 0), f.change(opening, deleteElement))
			b.rule(watched, isLarge, f.change(opening, deleteElement))
			return opening
		}
		// An incoming connection has no user until it is accepted, but its SYN-ACK has the listener's.
		arriving := watch(incoming, incoming)
		if !r.Dedicated {
			b.rule(output, isSYNACK, userIn(users, true), append(f.answeredFlow(), changeKey(arriving, deleteElement)))
		}
		// What a socket still has to send after it is closed has no user. QEMU is done with it, so it may be reset.
		b.rule(output, f.isIn(stalled, false), jump(closed))
		opening := watch(outgoing, output)
		// If the set is full, a connection that cannot be looked at may be a migration.
		b.rule(outgoing, isSYN, toPorts(r.Ports), f.isIn(opening, true), reset)
	}
}

// reaches matches a segment that has a byte at an offset from the start of its header.
// Linux 6.12 takes no offset above 255.
func reaches(offset uint32) steps { return steps{tcpField(1, offset, 1), compare(expr.CmpOpGte, 0)} }

// isLarge puts the length in network order, since nftables compares byte by byte.
var isLarge = steps{
	&expr.Meta{Key: expr.MetaKeyLEN, Register: 1},
	&expr.Byteorder{SourceRegister: 1, DestRegister: 1, Op: expr.ByteorderHton, Len: 4, Size: 4},
	compare(expr.CmpOpGte, binary.BigEndian.AppendUint32(nil, largePacket)...),
}

// takeRefusals returns how many segments the guard has reset since the last call.
func takeRefusals(kernel *nftables.Conn) uint64 {
	object, _ := kernel.ResetObject(&nftables.CounterObj{Table: table, Name: refusalsCounter})
	if counter, exists := object.(*nftables.CounterObj); exists {
		return counter.Packets
	}
	return 0
}
