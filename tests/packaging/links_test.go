package packaging

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

var (
	link        = regexp.MustCompile(`\]\(([^)#]*)(?:#([^)]*))?\)`)
	heading     = regexp.MustCompile(`(?m)^#+ (.*)`)
	punctuation = regexp.MustCompile(`[^\w -]`)
)

// checkLinks follows each link of the manual in a folder, to its file and its heading.
func checkLinks(t *testing.T, root string) {
	pages, _ := filepath.Glob(root + "/docs/*.md")
	for _, page := range append(pages, root+"/README.md") {
		for _, match := range link.FindAllStringSubmatch(read(t, page), -1) {
			target, anchor := filepath.Join(filepath.Dir(page), match[1]), match[2]
			if match[1] == "" {
				target = page
			}
			if _, err := os.Stat(target); err != nil || anchor != "" && !slices.Contains(anchors(read(t, target)), anchor) {
				t.Errorf("%s has a dead link, %s", filepath.Base(page), match[0])
			}
		}
	}
}

func anchors(text string) (all []string) {
	for _, match := range heading.FindAllStringSubmatch(text, -1) {
		all = append(all, strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-"))
	}
	return all
}

// The folder has what a package has beside the manual, and no more.
func TestTheManualHasNoDeadLink(t *testing.T) {
	root := t.TempDir()
	for _, name := range []string{"README.md", "LICENSE", "docs", "configs"} {
		lab.Check(t, os.Symlink(filepath.Join(lab.Root(), name), filepath.Join(root, name)))
	}
	checkLinks(t, root)
}
