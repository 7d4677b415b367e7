package migrate

import (
	"log/slog"
	"path"
	"slices"
	"strings"

	"github.com/qrdma/qrdma-proxy/internal/config"
)

// matches also takes a name as it is, since that may have the characters of a pattern.
func matches(pattern, name string) bool {
	matched, _ := path.Match(pattern, name)
	return matched || pattern == name
}

// MatchesAny says whether a domain's name is among some names and patterns.
func MatchesAny(patterns []string, name string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool { return matches(pattern, name) })
}

func isChosen(c *config.Config, name string) bool {
	return (len(c.Only) == 0 || MatchesAny(c.Only, name)) && !MatchesAny(c.Except, name)
}

// checkChoice refuses a name that no domain has, since a slip in --except would move the very guest
// that was to stay. A pattern may serve many hosts, so one that matches nothing is only warned of.
func checkChoice(c *config.Config, known []string, log *slog.Logger) error {
	for _, pattern := range slices.Concat(c.Only, c.Except) {
		_, malformed := path.Match(pattern, "")
		switch {
		case slices.ContainsFunc(known, func(name string) bool { return matches(pattern, name) }):
		case malformed != nil:
			return config.Errorf("%q is neither a domain nor a pattern; a pattern has *, ? and [a-z]", pattern)
		case strings.ContainsAny(pattern, "*?[") || len(known) == 0:
			log.Warn("no domain matches", "pattern", pattern)
		default:
			return config.Errorf("there is no domain %q; did you mean %q?", pattern, config.Nearest(pattern, known))
		}
	}
	return nil
}
