package cli

import (
	"encoding/json"
	"slices"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/command/doctor"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

func TestDoctorJudgesTheRightOfWhoeverWillWriteToQEMU(t *testing.T) {
	lab.NeedRoot(t)
	plain := []string{"env", "QRDMA_CONFIG=/dev/null", lab.Binary}
	confined := append([]string{lab.NeedProgram(t, "setpriv"), "--bounding-set", "-sys_ptrace"}, plain...)
	for _, c := range []struct {
		name           string
		daemon, doctor []string
		result, detail string
	}{
		{"without a daemon, root has the right", nil, plain, doctor.OK, "this process may write"},
		{"without a daemon, a confined process lacks it", nil, confined, doctor.Warn, "this process lacks CAP_SYS_PTRACE"},
		{"the daemon has it although doctor lacks it", plain, confined, doctor.OK, "the daemon may write"},
		{"the daemon lacks it although doctor has it", confined, plain, doctor.Warn, "the daemon lacks CAP_SYS_PTRACE"},
	} {
		t.Run(c.name, func(t *testing.T) {
			dir := lab.TempDir(t, "")
			flags := []string{"--insecure", "--transport", "tcp", "--socket-dir", dir + "/run", "--libvirt-socket", dir + "/absent"}
			if c.daemon != nil {
				lab.Start(t, slices.Concat(c.daemon, []string{"serve", "--listen", "127.0.0.1:0"}, flags)...).AwaitLog("listening")
			}
			p := lab.Start(t, slices.Concat(c.doctor, []string{"doctor", "--json"}, flags)...)
			p.Expect(1) // there is no libvirt
			var output struct{ Findings doctor.Findings }
			lab.Check(t, json.Unmarshal([]byte(p.Output()), &output))
			i := slices.IndexFunc(output.Findings, func(f doctor.Finding) bool { return f.Check == "private memory" })
			if i < 0 || output.Findings[i].Result != c.result {
				t.Fatalf("the findings are %+v", output.Findings)
			}
			lab.Contains(t, output.Findings[i].Detail, c.detail)
		})
	}
}
