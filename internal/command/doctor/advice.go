package doctor

import (
	"fmt"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/session"
)

const pathRemedy = "look for a slower hop or PCIe slot, a small MTU, a cap at the peer, or lost packets; on RoCE, set tos to the lossless class"

// advise says what would limit a migration. Rates that differ by less than a fifth count as equal, and one
// way is faster than another only if all of its samples are, so that noise does not change the verdict.
func (f *Findings) advise(c *config.Config, link *Link) {
	const check = "limit"
	below := func(a, b uint64) bool { return a < b-b/5 }
	before := len(*f)
	var own, other Rate // the fastest way, with this host's ordering and without
	var staged Rate
	for _, r := range link.Rates {
		switch {
		case link.Transport == session.RDMA && r.Strict != c.StrictOrdering:
			if r.AllLanes > other.AllLanes {
				other = r
			}
			continue
		case r.Staged:
			staged = r
		}
		if r.AllLanes > own.AllLanes {
			own = r
		}
	}
	rate := max(own.AllLanes, own.OneLane)

	if below(own.AllLanes, other.worst) {
		f.add(check, Warn, fmt.Sprintf("the other ordering gives %s, and this one %s", perSecond(other.AllLanes), perSecond(own.AllLanes)),
			fmt.Sprintf("set strict-ordering: %t on both hosts", other.Strict))
	}
	inFlight := uint64(float64(link.PortRate) * (time.Duration(link.RoundTripUS) * time.Microsecond).Seconds())
	switch {
	case c.MaxBandwidth > 0 && !below(rate, c.MaxBandwidth):
		f.add(check, Warn, "max-bandwidth keeps it to "+perSecond(rate), "raise max-bandwidth, unless that is meant")
	case !below(rate, link.PortRate):
	case link.Window < 2*inFlight:
		f.add(check, Warn, fmt.Sprintf("the window is too small for %s at this round trip", perSecond(link.PortRate)),
			fmt.Sprintf("set max-window: %dMiB on both hosts", 2*inFlight>>20+1))
	case link.Encrypted: // the rates cannot tell the CPUs from the path, so both are named
		f.add(check, Warn, fmt.Sprintf("the encrypted lanes carry %s of the port's %s", perSecond(rate), perSecond(link.PortRate)),
			"the CPUs encrypt and copy each page, so see whether they are busy; if not, "+pathRemedy+
				". Only on a network that you trust, require-encryption: false on both hosts lets the NIC write shared memory")
	default:
		f.add(check, Warn, fmt.Sprintf("the lanes carry %s of the port's %s", perSecond(rate), perSecond(link.PortRate)), pathRemedy)
	}
	if !own.Staged && staged.Staged && below(staged.AllLanes, own.worst) {
		f.add(check, Warn, "the peer's CPUs keep a guest in private memory to "+perSecond(staged.AllLanes), "give large guests shared memory, which the NIC writes")
	}
	// Half of the cores are left to the guests.
	switch cores := uint64(max(1, link.Cores/2)); {
	case own.Staged || link.PinHoles == 0:
	case below(cores*link.PinResident, rate):
		f.add(check, Warn, "pinning keeps a guest that comes to this host to "+perSecond(cores*link.PinResident), "give guests huge pages")
	case below(cores*link.PinHoles, rate):
		f.add(check, Warn, "pinning keeps a guest without prealloc that comes to this host to "+perSecond(cores*link.PinHoles), "preallocate guests' memory, or give them huge pages")
	}
	if len(*f) == before {
		f.ok(check, "the link itself, at %s; no setting would help", perSecond(rate))
	}
}
