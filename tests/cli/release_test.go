package cli

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

func TestAPackageOfALaterCommitUpgradesAnEarlierOne(t *testing.T) {
	lab.Long(t) // Only the long tests have git and rpm.
	script, err := filepath.Abs("../../packaging/release")
	lab.Check(t, err)
	dir, date := t.TempDir(), ""
	run := func(line ...string) string {
		t.Helper()
		cmd := exec.Command(line[0], line[1:]...)
		cmd.Dir = dir
		cmd.Env = append(os.Environ(), "GIT_COMMITTER_DATE="+date, "GIT_CONFIG_GLOBAL=/dev/null")
		text, err := cmd.CombinedOutput()
		if err != nil {
			t.Fatalf("%q: %v: %s", line, err, text)
		}
		return strings.TrimSpace(string(text))
	}
	number, _, _ := strings.Cut(strings.Fields(output(t, "version"))[1], "+")
	earlier := "1.0.0-1"
	upgrade := func() {
		t.Helper()
		later := number + "-" + run(script)
		run("dpkg", "--validate-version", later)
		run("dpkg", "--compare-versions", earlier, "lt", later)
		if run("rpm", "--eval", fmt.Sprintf("%%{lua:print(rpm.vercmp(%q, %q))}", earlier, later)) != "-1" {
			t.Errorf("to rpm, %s is no upgrade of %s", later, earlier)
		}
		earlier = later
	}
	commit := func(at string) {
		date = at
		run("git", "-c", "user.name=a", "-c", "user.email=a@example.org", "commit", "--allow-empty", "-m", "a")
	}

	upgrade() // This is a build from a tarball.
	run("git", "init")
	for range 11 { // A rebase makes commits in one second.
		commit("2030-01-01T12:00:00+09:00")
		upgrade()
	}
	commit("2030-01-01T00:00:00-08:00") // It is later, although its own clock reads earlier.
	shallow := t.TempDir()
	run("git", "clone", "--depth=1", "file://"+dir, shallow)
	dir = shallow
	upgrade()
	lab.Contains(t, earlier, run("git", "rev-parse", "--short=12", "HEAD"))
	lab.Check(t, os.WriteFile(dir+"/change", nil, 0o600))
	upgrade()
}
