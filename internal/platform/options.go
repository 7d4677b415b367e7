package platform

import (
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// commandLine is a QEMU's. Nothing but that tells a monitor's or a console's socket from the
// migration's, short of a connection, which QEMU would take for the migration.
type commandLine []string

// values returns those of an option, which may have one dash or two.
func (c commandLine) values(option string) (values []string) {
	for i := 1; i+1 < len(c); i++ {
		if c[i] == "-"+option || c[i] == "--"+option {
			values = append(values, c[i+1])
		}
	}
	return values
}

var (
	// number finds a port in any of QEMU's spellings, JSON included.
	number = regexp.MustCompile(`[:=]\s*"?(\d{1,5})\b`)
	// openEnded finds a socket whose port QEMU picks, or is handed.
	openEnded = regexp.MustCompile(`\bport"?[:=]\s*"?(0\b|[a-z])|\b(tcp|telnet|tn3270|websocket):[^,]*:(0|[a-z][a-z-]*)(,|$)`)
	rangeEnd  = regexp.MustCompile(`\bto"?[:=]\s*(\d+)`)
)

func numbersIn(pattern *regexp.Regexp, text string) (numbers []int) {
	for _, match := range pattern.FindAllStringSubmatch(text, -1) {
		n, _ := strconv.Atoi(match[1])
		numbers = append(numbers, n)
	}
	return numbers
}

// mayServe says whether a socket that QEMU listens on can be that of an incoming migration, or its NBD server.
func (c commandLine) mayServe(bound netip.AddrPort, disks bool) bool {
	incoming, port := c.values("incoming"), int(bound.Port())
	switch {
	case len(incoming) == 0:
		return false
	case !disks && !slices.Contains(incoming, "defer"):
		return slices.Contains(numbersIn(number, strings.Join(incoming, " ")), port)
	case bound.Addr().IsLoopback() || len(c.values("readconfig")) > 0:
		return false
	}
	return !c.mayOpen(port)
}

// mayOpen says whether an option other than -incoming can have opened a port. In doubt, it has.
func (c commandLine) mayOpen(port int) bool {
	const vncBase, websocketBase, gdbPort = 5900, 5700, 1234
	for i := 1; i < len(c); i++ {
		option, value := strings.TrimLeft(c[i-1], "-"), c[i]
		bases := []int{0}
		switch {
		case value == "-s" && port == gdbPort:
			return true
		case option == "incoming":
			continue
		case option == "vnc" || option == "display" && strings.HasPrefix(value, "vnc"):
			bases = []int{0, vncBase, websocketBase}
		case option != "spice" && openEnded.MatchString(value):
			return true
		}
		numbers, ends := numbersIn(number, value), numbersIn(rangeEnd, value)
		for _, base := range bases {
			if slices.Contains(numbers, port-base) || len(ends) > 0 && len(numbers) > 0 && slices.Min(numbers) <= port-base && port-base <= ends[0] {
				return true
			}
		}
	}
	return false
}

// name returns the guest's name by -name or else -uuid, or "".
func (c commandLine) name() string {
	const escapedComma = "\x00"
	for _, value := range c.values("name") {
		for part := range strings.SplitSeq(strings.ReplaceAll(value, ",,", escapedComma), ",") {
			if name, isNamed := strings.CutPrefix(part, "guest="); isNamed || !strings.Contains(part, "=") {
				return strings.ReplaceAll(name, escapedComma, ",")
			}
		}
	}
	return strings.Join(c.values("uuid"), "")
}
