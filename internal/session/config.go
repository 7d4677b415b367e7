package session

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// Config is one side's settings.
type Config struct {
	// Host is this host's name, and Aliases are what else its peers may call it.
	Host    string
	Aliases []string
	// TLS is nil for no authentication.
	TLS *tls.Config
	// CheckOwn, if set, says why a peer would refuse this side's certificate.
	CheckOwn func() error
	// Authorize, if set, may refuse a source that is authenticated.
	Authorize         func(*x509.Certificate) error
	Transport         string
	RequireEncryption bool
	ResumeTimeout     time.Duration
	// ResumeTimeoutIsDefault means that no operator chose ResumeTimeout. It then gives
	// way to the peer's explicit one, and is shortened where waiting is useless or harmful.
	ResumeTimeoutIsDefault bool
	Verify                 bool
	Pinning                rdmaproto.Pinning
	RDMA                   fabric.Provider
	// StrictOrdering is as in [fabric.Options], and so is MaxWindow, where 0 means the default.
	StrictOrdering bool
	MaxWindow      uint64
	// TypeOfService marks TCP's packets.
	TypeOfService uint8
	// Compress is one of package lane's ways, or "" for auto.
	Compress string
	// DeltaMemory bounds a source's digests, and is nil for the default. With 0 on either
	// side, pages go whole.
	DeltaMemory *uint64
	// Shared, if set, has the workers and the cap.
	Shared *lane.Shared
	// PoolSize, if set, is how many lanes carry the pages.
	PoolSize int
	// Dial, if set, replaces TCP.
	Dial func(ctx context.Context, address string) (net.Conn, error)
}

// DefaultMaxWindow fills 100 Gbit/s at 10 ms.
const DefaultMaxWindow = 256 << 20

func (c *Config) maxWindow() uint64 { return cmp.Or(c.MaxWindow, DefaultMaxWindow) }

func (c *Config) check() error {
	if c.RequireEncryption && c.TLS == nil {
		return errors.New("require-encryption is set, and there are no certificates")
	}
	return nil
}

func (c *Config) timeout() resumeTimeout {
	return resumeTimeout{c.ResumeTimeout, c.ResumeTimeoutIsDefault}
}

// wholePages says whether this side's operator wants no page sent in parts.
func (c *Config) wholePages() bool { return c.DeltaMemory != nil && *c.DeltaMemory == 0 }

// agreeCompression returns the way that holds. Off on either side wins, and then the source's choice.
func agreeCompression(source, destination string) string {
	if destination == lane.Off || source == "" || source == lane.Auto {
		return cmp.Or(destination, lane.Auto)
	}
	return source
}

func (c *Config) shared() *lane.Shared {
	if c.Shared == nil {
		return lane.NewShared(0)
	}
	return c.Shared
}
