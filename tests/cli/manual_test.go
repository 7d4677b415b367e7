package cli

import (
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/command/doctor"
	"github.com/qrdma/qrdma-proxy/internal/command/migrate"
	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/daemon"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// table returns the rows under a heading of docs/cli.md, by the code in their first cell.
func table(t *testing.T, heading string) map[string][]string {
	text, err := os.ReadFile(filepath.Join(lab.Root(), "docs/cli.md"))
	lab.Check(t, err)
	_, section, _ := strings.Cut(string(text), "# "+heading+"\n")
	section, _, _ = strings.Cut(section, "\n##")
	rows := map[string][]string{}
	for _, row := range regexp.MustCompile("(?m)^\\| `(?:--)?([a-z_-]+)[^`]*` \\| (.*) \\|$").FindAllStringSubmatch(section, -1) {
		rows[row[1]] = strings.Split(row[2], " | ")
	}
	return rows
}

func sameNames[V any](t *testing.T, what string, documented map[string]V, real []string) {
	t.Helper()
	if got, want := slices.Sorted(maps.Keys(documented)), slices.Sorted(slices.Values(real)); len(want) == 0 || !slices.Equal(got, want) {
		t.Errorf("%s:\ndocs/cli.md has %q\nthe code has    %q", what, got, want)
	}
}

func commands(t *testing.T) (names []string) {
	_, list, _ := strings.Cut(output(t, "--help"), "Available Commands:")
	for _, line := range regexp.MustCompile(`(?m)^  ([a-z]+) `).FindAllStringSubmatch(list, -1) {
		names = append(names, line[1])
	}
	return names
}

// flags returns the default of each of a command's flags, where its help gives one.
func flags(t *testing.T, command string) map[string]string {
	defaults := map[string]string{}
	for _, line := range regexp.MustCompile(`(?m)^      --([a-z-]+) .*?(?:\(default "?([^"\n]*)"?\))?$`).FindAllStringSubmatch(output(t, command+" --help"), -1) {
		defaults[line[1]] = line[2]
	}
	delete(defaults, "config")
	return defaults
}

func TestTheManualHasEveryCommand(t *testing.T) {
	sameNames(t, "commands", table(t, "Commands"), commands(t))
	sameNames(t, "flags of certs", table(t, "Flags of `certs`"), slices.Collect(maps.Keys(flags(t, "certs"))))
}

func TestTheManualHasEveryKeyWithItsDefaultAndItsCommands(t *testing.T) {
	link, other := table(t, "Keys of the link"), table(t, "Other keys")
	sameNames(t, "keys of the link", link, config.LinkKeys)
	sameNames(t, "other keys", other, slices.DeleteFunc(config.Keys(), func(key string) bool { return link[key] != nil }))

	takers := map[string][]string{}
	for _, command := range slices.DeleteFunc(commands(t), func(name string) bool { return name == "certs" }) {
		for key, fallback := range flags(t, command) {
			takers[key] = append(takers[key], command)
			if row := slices.Concat(link[key], other[key]); fallback != "" && (row == nil || row[0] != "`"+fallback+"`") {
				t.Errorf("the default of %s is %s, but its row is %q", key, fallback, row)
			}
		}
	}
	for key, row := range other {
		if want := strings.Join(takers[key], ", "); row[1] != want {
			t.Errorf("%s is a flag of %s, not of %s", key, want, row[1])
		}
	}
	for key := range link {
		if got := strings.Join(slices.DeleteFunc(takers[key], func(name string) bool { return name == "migrate" || name == "evacuate" || name == "restore" }), ", "); got != "demo, doctor, receive, send, serve" {
			t.Errorf("%s is a flag of %s", key, got)
		}
	}
}

func TestTheManualHasEveryJSONField(t *testing.T) {
	for heading, value := range map[string]any{
		"The report": report.Report{}, "A block": report.Block{}, "`status --json`": daemon.Status{}, "`doctor --json`": doctor.Finding{},
		"The `link` of `doctor --peer`": doctor.Link{}, "`evacuate --json`": migrate.Domain{},
	} {
		var names []string
		for field := range reflect.TypeOf(value).Fields() {
			if name, _, _ := strings.Cut(field.Tag.Get("json"), ","); field.IsExported() {
				names = append(names, name)
			}
		}
		sameNames(t, heading, table(t, heading), names)
	}
}
