package host

import (
	"fmt"
	"log/slog"
	"runtime"

	"github.com/qrdma/qrdma-proxy/internal/advice"
)

// maxChannels bounds the multifd channels. QEMU takes what each one holds for sent: a packet, and its
// socket's buffer. With hundreds, that is so much that it stops the guest far too early.
const maxChannels = 32

var errTooManyChannels = fmt.Errorf("more than %d multifd channels cannot keep the guest's downtime limit", maxChannels)

// DefaultChannels returns the number of multifd channels that suits this host.
func DefaultChannels() int { return max(2, min(runtime.NumCPU()/2, 8)) }

// CapChannels returns how many channels a migration gets, where the proxy can set that for both QEMUs.
func CapChannels(wanted int, log *slog.Logger) int {
	if wanted > maxChannels {
		log.Warn("fewer channels are used", "wanted", wanted, "channels", maxChannels, "reason", errTooManyChannels)
	}
	return min(wanted, maxChannels)
}

// CheckChannels refuses a migration for which somebody else has set too many.
func CheckChannels(multifd int) error {
	if multifd > maxChannels {
		return advice.With(fmt.Errorf("%w, and QEMU has opened %d", errTooManyChannels, multifd),
			"lower multifd-channels, which is --parallel-connections in virsh")
	}
	return nil
}
