package packaging

import (
	"debug/elf"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/cpu"

	"github.com/qrdma/qrdma-proxy/internal/daemon"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// slow runs a command that may take minutes, in dir.
func slow(t *testing.T, dir string, command ...string) *lab.Process {
	t.Helper()
	cmd := exec.Command(command[0], command[1:]...)
	cmd.Dir = dir
	p := lab.StartCmd(t, cmd)
	if p.WaitFor(30*time.Minute) != 0 {
		t.Fatalf("%q has failed:\n%s", command, p.Output())
	}
	return p
}

func only(t *testing.T, pattern string) string {
	t.Helper()
	found, _ := filepath.Glob(pattern)
	if len(found) != 1 {
		t.Fatalf("%s matches %q", pattern, found)
	}
	return found[0]
}

func script(name string) string { return filepath.Join(lab.Root(), "tests/packaging/testdata", name) }

const intact = "The guest runs at the destination, and its memory is intact."

var inBothPackages = []string{
	"/usr/bin/qrdma-proxy", "/etc/qrdma/qrdma.yaml", "/usr/lib/systemd/system/qrdma-proxy.service",
	"/usr/lib/systemd/system/qrdma-guard.service", "/usr/share/man/man1/qrdma-proxy-guard.1.gz", "/usr/share/doc/qrdma-proxy/CHANGELOG.md",
	"/usr/share/man/man1/qrdma-proxy.1.gz", "/usr/share/man/man1/qrdma-proxy-serve.1.gz", "/usr/share/doc/qrdma-proxy/docs/cli.md",
	"/usr/share/bash-completion/completions/qrdma-proxy", "/usr/share/fish/vendor_completions.d/qrdma-proxy.fish",
	"/usr/share/qrdma-proxy/domain.xml", "/usr/share/qrdma-proxy/apparmor/libvirt-qemu", "/usr/share/qrdma-proxy/selinux/qrdma_proxy.te",
}

// It tests what is committed, and not the working tree.
func TestAFreshClone(t *testing.T) {
	lab.Long(t)
	for _, program := range []string{"git", "make", "qemu-system-x86_64"} {
		lab.NeedProgram(t, program)
	}
	dir := lab.TempDir(t, "")
	clone := filepath.Join(dir, "clone")
	lab.Run(t, "git", "clone", "--quiet", lab.Root(), clone)
	slow(t, clone, "make", "build", "package")
	lab.Run(t, "mv", clone+"/bin/qrdma-proxy", only(t, clone+"/dist/*.deb"), only(t, clone+"/dist/*.rpm"), dir)
	lab.Check(t, os.RemoveAll(clone))
	deb, rpm := only(t, dir+"/*.deb"), only(t, dir+"/*.rpm")

	t.Run("builds a proxy that needs no checkout", func(t *testing.T) {
		lab.Contains(t, slow(t, "/", dir+"/qrdma-proxy", "demo").Log(), intact)
	})
	t.Run("needs no newer libibverbs than the deb asks for", func(t *testing.T) {
		program, err := elf.Open(dir + "/qrdma-proxy")
		lab.Check(t, err)
		defer program.Close()
		symbols, err := program.ImportedSymbols()
		lab.Check(t, err)
		for _, symbol := range symbols {
			const ofRelease28 = 8
			var minor int
			if _, _ = fmt.Sscanf(symbol.Version, "IBVERBS_1.%d", &minor); minor > ofRelease28 {
				t.Errorf("%s is of %s", symbol.Name, symbol.Version)
			}
		}
	})
	t.Run("builds an rpm", func(t *testing.T) {
		query := func(what string) string {
			return lab.Run(t, lab.NeedProgram(t, "rpm"), "--dbpath", t.TempDir(), "--query", "--package", what, rpm)
		}
		lab.Contains(t, query("--list"), append(inBothPackages, "/usr/share/zsh/site-functions/_qrdma-proxy", "/usr/share/licenses/qrdma-proxy/LICENSE")...)
		lab.Contains(t, query("--configfiles"), "/etc/qrdma/qrdma.yaml")
		lab.Contains(t, query("--requires"), "libc.so.6(GLIBC_2.", "libibverbs.so.1", "librdmacm.so.1", "libzstd.so.1")
	})
	t.Run("builds a deb whose docs have no dead link", func(t *testing.T) {
		root := t.TempDir()
		lab.Run(t, lab.NeedProgram(t, "dpkg-deb"), "--extract", deb, root)
		checkLinks(t, root+"/usr/share/doc/qrdma-proxy")
	})
	t.Run("builds packages that bring the fast cipher and its licence", func(t *testing.T) {
		if runtime.GOARCH != "amd64" {
			t.Skip("intel-ipsec-mb is only for amd64")
		}
		const licence = "/usr/share/doc/qrdma-proxy/LICENSE.intel-ipsec-mb"
		root := t.TempDir()
		lab.Run(t, lab.NeedProgram(t, "dpkg-deb"), "--extract", deb, root)
		lab.Contains(t, lab.Run(t, "cat", root+licence), "Intel Corporation", "Redistributions in binary form")
		lab.Contains(t, lab.Run(t, lab.NeedProgram(t, "rpm"), "--dbpath", t.TempDir(), "--query", "--package", "--list", rpm), licence)
		// An installed library would serve `version` too, so the program must define the symbols itself.
		program, err := elf.Open(root + "/usr/bin/qrdma-proxy")
		lab.Check(t, err)
		defer program.Close()
		symbols, err := program.DynamicSymbols()
		lab.Check(t, err)
		for _, variant := range []string{"vaes_avx512", "vaes_avx2", "avx_gen4"} {
			if !slices.ContainsFunc(symbols, func(s elf.Symbol) bool { return s.Name == "aes_gcm_dec_256_"+variant && s.Section != elf.SHN_UNDEF }) {
				t.Errorf("the variant %s is not linked in", variant)
			}
		}
		if cpu.X86.HasAVX2 {
			lab.Contains(t, lab.Run(t, root+"/usr/bin/qrdma-proxy", "version"), "AES-GCM: intel-ipsec-mb 2.")
		}
	})
	t.Run("builds a deb that installs, runs and goes away", func(t *testing.T) {
		for _, program := range []string{"dpkg", "man", "zsh", "fish"} {
			lab.NeedProgram(t, program)
		}
		p := inOverlay(t, deb)
		lab.Contains(t, p.Log(), intact)
		lab.Contains(t, p.Output(), append(inBothPackages, "QRDMA-PROXY-SERVE(1)", "--max-migrations", "fish: receive")...)
	})
	t.Run("builds an rpm whose removal lifts the rules, and whose upgrade does not", func(t *testing.T) {
		lab.NeedProgram(t, "rpm")
		inOverlay(t, rpm)
	})
	t.Run("builds a deb whose service migrates over RDMA under systemd", func(t *testing.T) {
		reports, _ := underSystemd(t, deb, "rdma")
		for _, r := range reports {
			// That is more than systemd's default limit on locked memory.
			if r.BytesRDMA == 0 || r.PeakPinnedBytes < 32*lab.MiB {
				t.Errorf("the daemon has not used RDMA on the whole guest: %+v", r)
			}
		}
	})
	t.Run("builds a deb whose service redirects and guards under systemd", func(t *testing.T) {
		reports, output := underSystemd(t, deb, "redirect", "nft_tproxy", "nft_log", "nfnetlink_log", "nft_reject_inet", "tcp_diag")
		for _, r := range reports {
			if !r.Encrypted {
				t.Errorf("the guest was not encrypted: %+v", r)
			}
		}
		lab.Contains(t, output, "ExecMainStatus=2", "left after the removal: []")
	})
}

// inOverlay takes a package from its installation to its removal, apart from this machine's files and firewall.
func inOverlay(t *testing.T, file string) *lab.Process {
	t.Helper()
	lab.NeedRoot(t)
	for _, program := range []string{"ip", "nft", "systemctl"} {
		lab.NeedProgram(t, program)
	}
	return slow(t, "/", "unshare", "--mount", "--net", script("install-in-overlay"), file, lab.TempDir(t, ""))
}

// underSystemd returns the reports of the packaged service, once it has taken a guest and sent it back,
// and all that the machine has printed.
func underSystemd(t *testing.T, deb, way string, modules ...string) ([]report.Report, string) {
	t.Helper()
	lab.NeedRoot(t)
	command := []string{lab.Script("rdma-vm"), "--kernel", lab.Item(t, "kernel-6.12"), "--cpus", "1", "--timeout", "1700"}
	for _, module := range modules {
		command = append(command, "--module", module)
	}
	output := slow(t, "/", append(command, "--", script("run-under-systemd"), deb, way)...).Output()
	lab.Contains(t, output, "Seccomp:\t2", "qrdma-keeper", "msg=reloaded", "msg=draining", "Result=success", "history.json")
	var status daemon.Status
	lab.Check(t, json.Unmarshal([]byte(regexp.MustCompile(`(?m)^\{.*`).FindString(output)), &status))
	if all := status.Migrations; len(all) != 2 || all[0].Status != report.Completed || all[1].Status != report.Completed {
		t.Fatalf("the guest has not gone there and back:\n%s", output)
	}
	return status.Migrations, output
}
