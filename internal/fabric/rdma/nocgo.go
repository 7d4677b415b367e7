//go:build !cgo

package rdma

import (
	"errors"
	"net/netip"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
)

// Built says whether this build has RDMA.
const Built = false

var errNotBuilt = errors.New("this build has no RDMA, because it was made with CGO_ENABLED=0")

// Listen implements fabric.Provider.
func (p *Provider) Listen(netip.Addr, *fabric.Counters) (fabric.Listener, error) {
	return nil, errNotBuilt
}

// Links implements fabric.Provider.
func (p *Provider) Links([]string, *fabric.Counters) ([]fabric.Link, error) { return nil, errNotBuilt }

// Limits returns what the named device can do.
func Limits(string) (fabric.Limits, error) { return fabric.Limits{}, errNotBuilt }

func gidsByDevice() map[string][]netip.Addr { return nil }
