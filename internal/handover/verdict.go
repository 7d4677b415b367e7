package handover

import "errors"

// Owner says whose the guest is.
type Owner uint8

// The owners.
const (
	Unknown Owner = iota
	AtSource
	AtDestination
	Split // each host has a part of it, as in a postcopy that has broken
)

// Advice tells the operator how to get to exactly one running guest.
type Advice string

// lost is for a source QEMU in postcopy that has no destination. It refuses cont, cannot
// be cancelled, and sends the devices to no other QEMU.
const lost = "the guest is lost: quit the source QEMU, and start the guest anew"

// The advice for a guest that is the source's.
const (
	ContIfCompleted Advice = "The destination has not run the guest: if the source QEMU says completed, cont it"
	QuitDestination Advice = "The destination QEMU has not run the guest: quit it, and cont the source if that is paused"
	CheckSource     Advice = "The source QEMU could not be put back: check its status, and cont it if it is paused"
	// UnlessStranded goes after other advice where the source QEMU may have switched to postcopy unseen.
	UnlessStranded Advice = "But if the source QEMU is in postcopy-paused and the destination QEMU has exited, " + lost
)

// The advice for any other.
const (
	AskDestination Advice = "the source is left paused. Ask the destination QEMU for its status: if it has loaded the guest, " +
		"run the guest there and quit the source; if not, quit the destination and then cont the source"
	AskBoth Advice = "ask both QEMUs for their status at once. If this one runs the guest, quit the destination. Otherwise, if the " +
		"destination has loaded the guest, run it there and quit the source; if not, quit the destination and then cont the source"
	AskBothFromDestination Advice = "ask both QEMUs for their status. If this one runs the guest, quit the source; " +
		"if not, and the source is there, quit this one and then cont the source"
	// Recover is for a side that cannot tell whether the destination QEMU has had the devices. Without them, it exits.
	Recover Advice = "postcopy has begun. If the destination QEMU has exited, " + lost + ". If it is still there, each host has part of " +
		"the guest. Do not quit or resume either QEMU: recover with virsh migrate --postcopy-resume, or with migrate-recover and " +
		"migrate resume=true, and then cont the destination if it is paused"
	// Restart and RestartOrCont are for a receiver that has seen its QEMU exit.
	Restart       Advice = "the source QEMU has switched to postcopy and the destination QEMU has exited, so " + lost
	RestartOrCont Advice = "the destination QEMU has exited. If the source QEMU is in postcopy-paused, " + lost +
		". Otherwise, cont the source if it is paused"
	// UnlessPostcopy goes before other advice where postcopy may have begun unseen.
	UnlessPostcopy Advice = "if the source QEMU's migration is postcopy-paused, " + Recover + ". Otherwise, "
	Salvage        Advice = "the source QEMU has died. If the destination QEMU says that its migration has completed, run the guest there; " +
		"if not, the guest is lost and must be started anew"
	AskLibvirt Advice = "libvirt decides where the guest runs, and `virsh domstate --reason` on both hosts shows that. " +
		"If either says post-copy, each host has part of the guest: destroy neither, and repeat virsh migrate with --postcopy --postcopy-resume. " +
		"If the domain has ended at the destination in post-copy, the guest is lost and must be started anew"
)

// Verdict is the result of a migration. That of a failure is also its error.
type Verdict struct {
	Owner  Owner
	Advice Advice
	// Cause is nil if the guest has moved.
	Cause error
	// SourceDied means that the source QEMU is known to be gone.
	SourceDied bool
	// Partial means that the destination QEMU has had part of the guest, and can never have it all.
	Partial bool
}

// Err returns the verdict if it is a failure, and else nil.
func (v Verdict) Err() error {
	if v.Cause == nil {
		return nil
	}
	return v
}

func (v Verdict) Error() string {
	switch {
	case v.Owner != AtSource:
		return v.Cause.Error() + ". The outcome is unknown: " + string(v.Advice)
	case v.Advice != "":
		return v.Cause.Error() + ". " + string(v.Advice)
	}
	return v.Cause.Error()
}

func (v Verdict) Unwrap() error { return v.Cause }

// IsUnknown says whether a migration that has ended with err needs the operator to
// find the guest. After any other error, the guest is the source's.
func IsUnknown(err error) bool {
	v, is := errors.AsType[Verdict](err)
	return is && v.Owner != AtSource
}
