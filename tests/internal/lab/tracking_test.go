package lab_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/command/testguest"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

type refusal string

// refusable is a test that outlives the lab's refusal.
type refusable struct{ testing.TB }

func (refusable) Fatalf(format string, args ...any) { panic(refusal(fmt.Sprintf(format, args...))) }

// refusalOf returns the message with which the lab stops do, or "".
func refusalOf(t *testing.T, do func(testing.TB)) (message refusal) {
	defer func() {
		if cause := recover(); cause != nil {
			message = cause.(refusal)
		}
	}()
	do(refusable{t})
	return ""
}

// twoNodes returns a guest whose node "low" comes first in its address space. It uses
// a number of bytes, and its backends are created in the order given.
func twoNodes(release string, used int, first, second string) lab.Guest {
	const backend = " -object memory-backend-ram,size=8M,id="
	return lab.Guest{
		QEMU: release, Size: 16 * lab.MiB, Backend: "none", Load: testguest.Load{Hot: used},
		Args: strings.Fields(backend + first + backend + second + " -numa node,memdev=low -numa node,memdev=high"),
	}
}

func TestAGuestWhoseWritesQEMUWouldLoseIsRefused(t *testing.T) {
	const even = 32 * lab.MiB
	start := func(t testing.TB, g lab.Guest) { g.Start(t) }
	keepPaused := func(t testing.TB, g lab.Guest) { g.Start(t, "-S") }
	continueLater := func(t testing.TB, g lab.Guest) { g.Start(t, "-S").Do("cont", nil) }
	for _, c := range []struct {
		name    string
		guest   lab.Guest
		use     func(testing.TB, lab.Guest)
		refused string // the block, or "" if the guest may run
	}{
		{"7.2 loses writes to its only block", lab.Guest{QEMU: "7.2", Size: even}, start, "ram"},
		{"7.2 tracks a block of an odd size", lab.Guest{QEMU: "7.2", Size: even + lab.OddSize}, start, ""},
		{"a paused guest writes nothing", lab.Guest{QEMU: "7.2", Size: even}, keepPaused, ""},
		{"a paused guest is refused when it is continued", lab.Guest{QEMU: "7.2", Size: even}, continueLater, "ram"},
		{"Linux is refused too", lab.Guest{QEMU: "7.2", Size: 4 * even, Linux: true}, start, "ram"},
		{"10.0 tracks the block that was created first", twoNodes("10.0", lab.MiB, "low", "high"), start, ""},
		{"10.0 loses writes to a node that was created second", twoNodes("10.0", lab.MiB, "high", "low"), start, "low"},
		{"11.1 loses writes that reach into a second node", twoNodes("11.1", 10*lab.MiB, "low", "high"), start, "high"},
	} {
		t.Run(c.name, func(t *testing.T) {
			message := string(refusalOf(t, func(t testing.TB) { c.use(t, c.guest) }))
			if c.refused != "" {
				lab.Contains(t, message, fmt.Sprintf("writes to block %q", c.refused))
			} else if message != "" {
				t.Error(message)
			}
		})
	}
}
