package nic

import (
	"net/netip"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/fabric/rdma"
)

// Provider returns the real engine on a host.
func (h *Host) Provider() *rdma.Provider { return &rdma.Provider{Verbs: h, Completion: "event"} }

// Provider returns the real engine for both ends: it dials at the near host, and listens at the far one.
func (n *Network) Provider() fabric.Provider { return bothEnds{n.Near.Provider(), n.Far.Provider()} }

type bothEnds struct {
	*rdma.Provider
	far *rdma.Provider
}

func (b bothEnds) Listen(local netip.Addr, peers []netip.Addr, options fabric.Options) (fabric.Listener, error) {
	return b.far.Listen(local, peers, options)
}
