package fabric

import (
	"context"
	"log/slog"
	"net/netip"
	"time"
)

// MaxGreeting bounds the bytes that open a connection, each way.
const MaxGreeting = 48

// Provider makes the connections of an RDMA-like fabric.
type Provider interface {
	// Locals returns the addresses from which it could dial. The unspecified address comes
	// first if the configuration names none, so that the routing table chooses.
	Locals() []netip.Addr
	// Pinnable returns how much more memory the process should pin.
	Pinnable() uint64
	// Listen serves one migration. Unless the provider is configured with addresses, it
	// listens on local, which the session came to. It looks for an address that the peers can
	// reach only if local has no device, or if peers lacks the unspecified address.
	Listen(local netip.Addr, peers []netip.Addr, options Options) (Listener, error)
	// Links returns one Link for each path to a listener's addresses.
	Links(addrs []string, options Options) ([]Link, error)
}

// Options hold for the connections of one migration.
type Options struct {
	Counters *Counters
	// Log hears of the failures that no call can return.
	Log *slog.Logger
	// StrictOrdering keeps the device from reordering its accesses to memory.
	StrictOrdering bool
	// MaxWindow bounds the memory for messages that are on their way.
	MaxWindow uint64
	// RoundTrip is the path's, by which the dialling end sizes the queues of both.
	RoundTrip time.Duration
}

// Window returns how many bytes must be on their way to keep a link of that rate busy.
func (o Options) Window(rate uint64) uint64 {
	// The hosts take their time too, and only some batches are acknowledged at once.
	const turnaround, margin = time.Millisecond, 2
	return min(uint64(margin*float64(rate)*(o.RoundTrip+turnaround).Seconds()), o.MaxWindow)
}

// Link is one path to a peer.
type Link interface {
	// Dial returns a connection and the peer's answer to the greeting, which may
	// be padded with zeros. A refusal is a [*Rejected].
	Dial(ctx context.Context, greeting []byte) (Conn, []byte, error)
	String() string
}

// Listener takes the connections of one migration, and owns their domains.
type Listener interface {
	Addrs() []string
	// Accept blocks until a peer asks to connect, or until Close.
	Accept() (Request, error)
	// Close stops listening, and revokes and releases the domains.
	Close()
}

// Request is a peer's attempt to connect. Accept or Reject ends it.
type Request interface {
	// Greeting may be padded with zeros.
	Greeting() []byte
	// Domain is where the connection's writes will go.
	Domain() Domain
	Accept(answer []byte) (Conn, error)
	Reject(reason string)
}

// Limits is what a domain's device can do.
type Limits struct {
	OnDemand   bool
	Regions    int
	RegionSize uint64
	Pinnable   uint64 // as the provider has it
	Rate       uint64 // of the port, in bytes a second, or 0
}

// Rejected is a peer's refusal of a connection.
type Rejected struct{ Reason string }

func (r *Rejected) Error() string { return "the peer refused: " + r.Reason }
