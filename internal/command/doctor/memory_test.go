package doctor

import (
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/host/virt"
	"github.com/qrdma/qrdma-proxy/internal/session"
)

func expect(t *testing.T, f Findings, result, detail string) {
	t.Helper()
	if len(f) != 1 || f[0].Result != result || !strings.Contains(f[0].Detail, detail) {
		t.Errorf("the findings are %+v, and not one %q with %q", f, result, detail)
	}
}

func TestADomainsMemory(t *testing.T) {
	for _, c := range []struct {
		name           string
		memory         virt.Memory
		result, detail string
	}{
		{"private memory is fine", virt.Memory{}, OK, "private memory"},
		{"private memory keeps its limits", virt.Memory{Constrained: true}, OK, "private memory"},
		{"a private file is relayed", virt.Memory{PrivateFile: true}, Warn, "private mapping of a file"},
		{"a shared cell does not hide a private file", virt.Memory{Shared: true, PrivateFile: true}, Warn, "relayed"},
		{"shared memory has a cost", virt.Memory{Shared: true}, OK, "no KSM"},
		{"shared huge pages have none", virt.Memory{Shared: true, HugePages: true}, OK, "in huge pages"},
		{"shared memory escapes its limits", virt.Memory{Shared: true, Constrained: true}, Warn, "charged to the daemon"},
		{"allocated shared memory keeps them", virt.Memory{Shared: true, Constrained: true, Immediate: true}, OK, "shared memory"},
	} {
		t.Run(c.name, func(t *testing.T) {
			var f Findings
			f.memory(new(config.Config), c.memory)
			expect(t, f, c.result, c.detail)
		})
	}
}

func TestANICIsNamedOnlyWhereItCanWrite(t *testing.T) {
	for _, c := range []struct {
		settings config.Config
		writer   string
	}{
		{config.Config{}, "a NIC can write"},
		{config.Config{RequireEncryption: true}, "the destination daemon writes"},
		{config.Config{Transport: session.TCP}, "the destination daemon writes"},
	} {
		for _, memory := range []virt.Memory{{Shared: true}, {Shared: true, HugePages: true}} {
			var f Findings
			f.memory(&c.settings, memory)
			expect(t, f, OK, c.writer)
		}
	}
}

func TestTheRightToTrace(t *testing.T) {
	for _, c := range []struct {
		name                  string
		capable               bool
		scope, result, detail string
	}{
		{"the capability is enough under scope 2", true, "2", OK, "may write"},
		{"nothing is enough under scope 3", true, "3", Warn, "ptrace_scope is 3"},
		{"scope 1 needs the capability", false, "1", Warn, "is relayed"},
		{"scope 0 allows the same user", false, "0", Warn, "its own user"},
		{"so does a kernel without Yama", false, "", Warn, "its own user"},
	} {
		t.Run(c.name, func(t *testing.T) {
			var f Findings
			f.rightToTrace("the daemon", c.capable, c.scope)
			expect(t, f, c.result, c.detail)
		})
	}
}
