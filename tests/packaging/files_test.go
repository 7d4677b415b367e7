// Package packaging tests the files in configs, and the packages.
package packaging

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

func shipped(name string) string { return filepath.Join(lab.Root(), "configs", name) }

func read(t *testing.T, file string) string {
	t.Helper()
	text, err := os.ReadFile(file)
	lab.Check(t, err)
	return string(text)
}

func TestSystemdTakesTheUnits(t *testing.T) {
	analyze, dir := lab.NeedProgram(t, "systemd-analyze"), t.TempDir()
	unit, guard := filepath.Join(dir, "qrdma-proxy.service"), filepath.Join(dir, "qrdma-guard.service")
	for _, file := range []string{unit, guard} {
		text := strings.ReplaceAll(read(t, shipped(filepath.Base(file))), "/usr/bin/qrdma-proxy", lab.Binary)
		lab.Check(t, os.WriteFile(file, []byte(text), 0o644))
	}
	// An unknown key is only a warning, and warnings about other units are not ours.
	verify := lab.Start(t, analyze, "verify", "--man=no", unit, guard)
	if verify.Expect(0); strings.Contains(verify.Log(), "qrdma-") {
		t.Error("systemd has a complaint")
	}
	lab.Run(t, analyze, "security", "--offline=true", "--threshold=40", unit)

	text := read(t, unit)
	lab.Contains(t, text, "\nType=notify\n", "\nLimitMEMLOCK=infinity\n")
	if limit := regexp.MustCompile(`(?m)^(Memory(Max|High|Limit|SwapMax)|LimitAS)=`).FindString(text); limit != "" {
		t.Errorf("%s would limit the guests, whose pages are charged to the daemon", limit)
	}
}

func TestLibvirtTakesTheExampleDomain(t *testing.T) {
	lab.NeedRoot(t) // for others, libvirt is not installed
	lab.NeedProgram(t, "xmllint")
	lab.Run(t, lab.NeedProgram(t, "virt-xml-validate"), shipped("domain.xml"), "domain")
}

func TestBashCompletesCommandsAndFlags(t *testing.T) {
	// The stub stands for the package bash-completion, which splits the line.
	const complete = `source <("$1" completion bash)
		_get_comp_words_by_ref() { words=("${COMP_WORDS[@]}") cword=$COMP_CWORD cur=${COMP_WORDS[-1]} prev=${COMP_WORDS[-2]}; }
		COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
		__start_qrdma-proxy
		echo "${COMPREPLY[*]}"`
	for typed, want := range map[string]string{"rec": "receive\n", "send --max-p": "--max-pinned\n"} {
		if got := lab.Run(t, append([]string{"bash", "-c", complete, "bash", lab.Binary}, strings.Fields(typed)...)...); got != want {
			t.Errorf("%q is completed to %q", typed, got)
		}
	}
}

// That they compile is all that is tested: no test machine enforces them.
func TestTheAppArmorRulesCompile(t *testing.T) {
	lab.Long(t)
	profile := filepath.Join(t.TempDir(), "profile")
	lab.Check(t, os.WriteFile(profile, []byte("profile qemu {\n"+read(t, shipped("apparmor/libvirt-qemu"))+"}\n"), 0o644))
	lab.Run(t, lab.NeedProgram(t, "apparmor_parser"), "--skip-kernel-load", "--skip-cache", profile)
}

func TestTheSELinuxModuleCompiles(t *testing.T) {
	lab.Long(t)
	built := filepath.Join(t.TempDir(), "qrdma_proxy")
	lab.Run(t, lab.NeedProgram(t, "checkmodule"), "-M", "-m", "-o", built+".mod", shipped("selinux/qrdma_proxy.te"))
	lab.Run(t, lab.NeedProgram(t, "semodule_package"), "-o", built+".pp", "-m", built+".mod", "-f", shipped("selinux/qrdma_proxy.fc"))
}
