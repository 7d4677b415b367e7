package fabric

import (
	"context"
	"net/netip"
)

// MaxGreeting bounds the bytes that open a connection, each way.
const MaxGreeting = 48

// Provider makes the connections of an RDMA-like fabric.
type Provider interface {
	// Listen serves one migration. Unless the provider is configured with
	// addresses, it listens on local.
	Listen(local netip.Addr, counters *Counters) (Listener, error)
	// Links returns one Link for each path to a listener's addresses.
	Links(addrs []string, counters *Counters) ([]Link, error)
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

// Request is a peer's wish to connect. Accept or Reject ends it.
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
}

// Rejected is a peer's refusal of a connection.
type Rejected struct{ Reason string }

func (r *Rejected) Error() string { return "the peer refused: " + r.Reason }
