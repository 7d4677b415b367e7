package proc

import (
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestASocketFitsInItsFolderWhateverTMPDIRIs(t *testing.T) {
	base, err := os.MkdirTemp("/tmp", "q")
	if err != nil {
		t.Fatal(err)
	}
	defer os.RemoveAll(base)
	t.Chdir(base)
	for length := 1; length <= 120; length++ {
		relative := strings.Repeat("x", length)
		if err := os.Mkdir(relative, 0o700); err != nil {
			t.Fatal(err)
		}
		t.Setenv("TMPDIR", relative)
		dir, err := TempDirFor("qrdma-", "sock")
		if err != nil {
			t.Fatal(err)
		}
		defer os.RemoveAll(dir)
		listener, err := net.Listen("unix", filepath.Join(dir, "sock"))
		if err != nil {
			t.Fatal(err)
		}
		listener.Close()
		tmpdir := filepath.Join(base, relative)
		if inside := filepath.Dir(dir) == tmpdir; inside != (len(tmpdir) <= 85) {
			t.Errorf("TMPDIR %s gives %s", tmpdir, dir)
		}
	}
}
