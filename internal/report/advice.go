package report

import (
	"fmt"
	"strings"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// Remedies are those against a guest that does not converge which a migration has already.
type Remedies struct{ AutoConverge, Postcopy bool }

// Advise returns what else would make a migration end.
func (has Remedies) Advise(o rdmaproto.Outlook) string {
	var steps []string
	if o.LimitedBy == ByCap {
		steps = append(steps, "raise the bandwidth cap")
	}
	steps = append(steps, fmt.Sprintf("allow a downtime of %d ms", o.DowntimeNeededMS))
	switch {
	case has.Postcopy: // it is allowed, and has not begun
		steps = append(steps, "or switch to postcopy")
	case has.AutoConverge:
		steps = append(steps, "or migrate with postcopy")
	default:
		steps = append(steps, "or migrate with auto-converge or postcopy")
	}
	return strings.Join(steps, ", ")
}
