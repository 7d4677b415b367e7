package lab

import (
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"
	"time"
)

// releaseCommit is the release that the proxy under test must keep working with.
const releaseCommit = "7e5957f04213593d232b7ca8a8a32cf2d307040e"

var buildingRelease sync.Mutex

// Release returns the released qrdma-proxy. It is built from the repository's history
// once, and kept in the lab's folder.
func Release(t testing.TB) string {
	t.Helper()
	buildingRelease.Lock()
	defer buildingRelease.Unlock()
	Need(t, folder() != "", "the folder of `tests/lab/prepare`")
	binary := filepath.Join(folder(), "release-"+releaseCommit[:7], "qrdma-proxy")
	if _, err := os.Stat(binary); err == nil {
		return binary
	}
	absent := exec.Command("git", "-C", Root(), "cat-file", "-e", releaseCommit+"^{commit}").Run()
	Need(t, absent == nil, "a clone whose history has commit "+releaseCommit)

	// The binary gets its name last, so a build that is cut short leaves none.
	Check(t, os.MkdirAll(filepath.Dir(binary), 0o755))
	source := TempDir(t, filepath.Dir(binary))
	Run(t, "git", "-C", Root(), "archive", "--output", source+"/source.tar", releaseCommit)
	Run(t, "tar", "-C", source, "-xf", source+"/source.tar")
	build := Start(t, "go", "build", "-C", source, "-buildvcs=false", "-o", "built", "./cmd/qrdma-proxy")
	if build.WaitFor(10*time.Minute) != 0 {
		t.Fatal("the release does not build")
	}
	Check(t, os.Rename(source+"/built", binary))
	return binary
}
