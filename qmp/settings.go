package qmp

import (
	"context"
	"maps"
	"slices"
)

// Settings are migration capabilities and parameters, by QEMU's names.
type Settings struct {
	Capabilities map[string]bool
	// Parameters have the types that JSON decodes to, so each number is a float64.
	Parameters map[string]any
}

// What the destination must have as the source has it. Nothing else is taken from
// a peer.
var (
	sharedCapabilities = []string{
		"multifd", "xbzrle", "compress", "block", "zero-blocks", "postcopy-ram", "postcopy-preempt", "return-path",
		"switchover-ack", "dirty-bitmaps", "x-ignore-shared", "validate-uuid", "x-colo",
	}
	sharedParameters = []string{"multifd-channels", "multifd-compression", "zero-page-detection"}
)

type capability struct {
	Name  string `json:"capability"`
	State bool   `json:"state"`
}

// Settings returns all of QEMU's migration settings.
func (m *Monitor) Settings(ctx context.Context) (Settings, error) {
	s := Settings{Capabilities: map[string]bool{}}
	var list []capability
	if err := m.Execute(ctx, "query-migrate-capabilities", nil, &list); err != nil {
		return s, err
	}
	for _, c := range list {
		s.Capabilities[c.Name] = c.State
	}
	err := m.Execute(ctx, "query-migrate-parameters", nil, &s.Parameters)
	return s, err
}

func (m *Monitor) apply(ctx context.Context, s Settings) error {
	list := []capability{}
	for name, state := range s.Capabilities {
		list = append(list, capability{name, state})
	}
	err := m.Execute(ctx, "migrate-set-capabilities", map[string]any{"capabilities": list}, nil)
	if err != nil || len(s.Parameters) == 0 {
		return err
	}
	return m.Execute(ctx, "migrate-set-parameters", s.Parameters, nil)
}

// only returns the settings that have these names.
func (s Settings) only(capabilities, parameters []string) Settings {
	return Settings{pick(s.Capabilities, capabilities), pick(s.Parameters, parameters)}
}

func (s Settings) names() (capabilities, parameters []string) {
	return slices.Collect(maps.Keys(s.Capabilities)), slices.Collect(maps.Keys(s.Parameters))
}

func pick[V any](from map[string]V, names []string) map[string]V {
	picked := map[string]V{}
	for _, name := range names {
		if value, ok := from[name]; ok {
			picked[name] = value
		}
	}
	return picked
}
