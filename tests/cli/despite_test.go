package cli

import (
	"os"
	"testing"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

func TestStatusFindsTheDaemonDespiteATypoInTheFile(t *testing.T) {
	dir := lab.TempDir(t, "")
	start(t, dir, "serve --name hosta --insecure --listen 127.0.0.1:0 --socket-dir {dir}/run --libvirt-socket {dir}/none").AwaitLog("listening")
	lab.Check(t, os.WriteFile(dir+"/typo.yaml", []byte("lisen: x\ntransport: tpc\nsocket-dir: "+dir+"/run\n"), 0o644))
	status := start(t, dir, "status --config typo.yaml")
	status.Expect(0, "going on despite the config file", `unknown key "lisen"`)
	lab.Contains(t, status.Output(), "hosta: qrdma-proxy ")
	start(t, dir, "status --config typo.yaml --socket-dir run").Expect(2, "not an absolute path")
}

func TestHelpShowsThatEncryptionIsRequired(t *testing.T) {
	if got := flags(t, "serve")["require-encryption"]; got != "true" {
		t.Errorf("the default is shown as %q", got)
	}
}
