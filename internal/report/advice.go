package report

// AdvicePostcopy is the advice for a migration that fails in postcopy.
const AdvicePostcopy = "postcopy has begun, so each host has part of the guest. Do not quit or resume either QEMU: " +
	"recover with virsh migrate --postcopy-resume, or with migrate-recover and migrate resume=true"

// Unknown is a failure after which the guest may be on either host.
type Unknown struct {
	Cause  error
	Advice string
}

func (u *Unknown) Error() string { return u.Cause.Error() + ". The outcome is unknown: " + u.Advice }
func (u *Unknown) Unwrap() error { return u.Cause }

// UnlessPostcopy qualifies advice where postcopy may have begun unseen. To quit
// either QEMU would lose the guest then.
func UnlessPostcopy(advice string) string {
	return "if either QEMU's migration is postcopy-paused, " + AdvicePostcopy + ". Otherwise, " + advice
}

// Leftover is a failure that leaves the guest the source's, and something to do for
// whoever controls the QEMUs.
type Leftover struct {
	Cause  error
	Advice string
}

func (l *Leftover) Error() string { return l.Cause.Error() + ". " + l.Advice }
func (l *Leftover) Unwrap() error { return l.Cause }
