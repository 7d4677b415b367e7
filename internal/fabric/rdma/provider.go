// Package rdma is the fabric on verbs: InfiniBand, RoCE and iWARP.
//
//	provider.go, addresses.go   which devices there are, and which to use
//	dial.go, listen.go          the two ends of a connection come about
//	conn.go, events.go          its queues, and how it ends
//	post.go, receive.go         messages in slots, under credits
//	exposure.go                 the memory that a migration's connections may write from
//	domain.go                   the guest memory that a migration's connections may write
//	wire.go                     the formats
package rdma

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/fabric/memlock"
	"github.com/qrdma/qrdma-proxy/internal/fabric/verbs"
)

// Built says whether this build has RDMA.
const Built = verbs.Built

// The ports to listen on when none are configured.
const DefaultFirstPort, DefaultLastPort = 49301, 49555

// Provider is a fabric.Provider. The zero value leaves all choices to the system.
type Provider struct {
	// Devices and Addresses pin the local ends. Each one makes a link.
	Devices   []string
	Addresses []netip.Addr
	// FirstPort and LastPort bound the listeners' ports. 0 means the default ones.
	FirstPort, LastPort uint16
	TypeOfService       uint8
	// Completion is "event", "poll", or anything else for a choice by CPU count.
	Completion string
	// Verbs, if set, replaces the host's own.
	Verbs verbs.Library
}

func (p *Provider) library() verbs.Library { return cmp.Or[verbs.Library](p.Verbs, verbs.System{}) }

// Pinnable implements fabric.Provider. The kernel's count includes a NIC's queues.
func (p *Provider) Pinnable() uint64 { return memlock.Spare(p.library().LockedMemory()) }

// isTight says whether the locked-memory limit calls for small queues.
func (p *Provider) isTight() bool {
	limit, _ := p.library().LockedMemory()
	return limit < 64<<20
}

// explainPinning names the limit, if that is the likely cause of err.
func (p *Provider) explainPinning(what string, err error) error {
	limit, _ := p.library().LockedMemory()
	if err == nil || limit == memlock.Unlimited || errors.Is(err, unix.ENODEV) {
		return err
	}
	return fmt.Errorf("pin %s: the locked-memory limit is %d KiB; raise LimitMEMLOCK or ulimit -l: %w", what, limit>>10, err)
}

// Attributes returns what the named device can do.
func (p *Provider) Attributes(name string) (verbs.Attributes, error) {
	devices, err := p.library().Devices()
	for _, d := range devices {
		if d.Name() == name {
			return d.Query()
		}
	}
	return verbs.Attributes{}, errors.Join(fmt.Errorf("RDMA device %s cannot be opened; install its driver (ibverbs-providers) and load rdma_ucm", name), err)
}

// TimePinning returns how long the device in use takes to register mem.
func (p *Provider) TimePinning(mem []byte) (took time.Duration, err error) {
	addrs, err := p.choose(netip.Addr{}, nil)
	if err != nil {
		return 0, err
	}
	err = p.whileBound(addrs[0], func(e verbs.Endpoint) error {
		pd, err := e.Device().NewProtectionDomain()
		if err != nil {
			return err
		}
		began := time.Now()
		region, err := pd.Register(mem, verbs.RemoteWrite)
		if took = time.Since(began); err == nil {
			err = region.Close()
		}
		return errors.Join(err, pd.Close())
	})
	return took, err
}
