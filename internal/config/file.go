package config

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const maxFileSize = 1 << 20

// file is a config file. Its scalars stay text, because YAML's own reading would
// make 0660 and 660 two different modes, and a host named "no" a boolean.
type file struct {
	path   string
	values map[string]any
	lines  map[string]int
}

func readText(path string) ([]byte, error) {
	opened, err := os.Open(path)
	var text []byte
	if err == nil {
		defer opened.Close()
		text, err = io.ReadAll(io.LimitReader(transform.NewReader(opened, unicode.BOMOverride(unicode.UTF8.NewDecoder())), maxFileSize))
	}
	switch {
	case errors.Is(err, os.ErrPermission):
		return nil, fmt.Errorf("read the config file: %w; run this as root, or name another with --config", err)
	case err != nil:
		return nil, fmt.Errorf("read the config file: %w; --config and QRDMA_CONFIG take the path of a YAML file", err)
	case len(text) == maxFileSize:
		return nil, fmt.Errorf("%s is too large for a config file; name the right one with --config", path)
	}
	return text, nil
}

// readFile returns the entries that are well-formed, and the first fault.
func readFile(path string) (file, error) {
	f := file{path, map[string]any{}, map[string]int{}}
	text, err := readText(path)
	if err != nil {
		return f, err
	}
	var fault error
	for decoder := yaml.NewDecoder(bytes.NewReader(text)); ; {
		var document yaml.Node
		if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
			return f, fault
		} else if err != nil {
			return f, cmp.Or(fault, fmt.Errorf(`%s: %w (the file must be YAML alone; indent with spaces, not tabs or no-break spaces, `+
				`and quote a value that begins with [ or *, as in "[::]:%s")`, path, err, DefaultPort))
		}
		fault = cmp.Or(fault, f.eachEntry(document.Content[0], Keys(), f.lines, f.add))
	}
}

func (f *file) errorAt(node *yaml.Node, format string, args ...any) error {
	return fmt.Errorf("%s:%d: %s", f.path, node.Line, fmt.Sprintf(format, args...))
}

func resolve(node *yaml.Node) *yaml.Node {
	if node.Alias != nil {
		return node.Alias
	}
	return node
}

func isNull(node *yaml.Node) bool { return node.Tag == "!!null" }

// eachEntry visits the entries of a mapping whose keys are known, and not yet in seen.
// It goes on after a fault, and returns the first.
func (f *file) eachEntry(mapping *yaml.Node, known []string, seen map[string]int, visit func(name string, value *yaml.Node) error) (fault error) {
	if mapping.Kind == yaml.ScalarNode && !isNull(mapping) {
		return f.errorAt(mapping, "expected lines such as %q, not %.40q", known[0]+": value", mapping.Value)
	}
	if mapping.Kind == yaml.SequenceNode {
		return f.errorAt(mapping, "expected lines such as %q, not a list", known[0]+": value")
	}
	for entry := range slices.Chunk(mapping.Content, 2) {
		name, value := strings.ToLower(entry[0].Value), resolve(entry[1])
		switch line, twice := seen[name]; {
		case !slices.Contains(known, name):
			fault = cmp.Or(fault, f.errorAt(entry[0], "unknown key %q; did you mean %q?", entry[0].Value, Nearest(name, known)))
		case twice:
			fault = cmp.Or(fault, f.errorAt(entry[0], "%s is set on line %d already", name, line))
		case !isNull(value):
			seen[name] = entry[0].Line
			fault = cmp.Or(fault, visit(name, value))
		}
	}
	return fault
}

func (f *file) scalar(name string, node *yaml.Node) (string, error) {
	if node = resolve(node); node.Kind != yaml.ScalarNode {
		return "", f.errorAt(node, "%s takes a single value", name)
	}
	if strings.ContainsRune(node.Value, utf8.RuneError) {
		return "", f.errorAt(node, "%s is not UTF-8 text; save the file as UTF-8", name)
	}
	return strings.TrimSpace(node.Value), nil
}

func (f *file) add(name string, value *yaml.Node) (err error) {
	switch {
	case name == "peers" && value.Kind != yaml.ScalarNode:
		f.values[name], err = f.peers(value)
	case value.Kind == yaml.SequenceNode && keyNamed(name).shape == list:
		f.values[name], err = f.items(name, value)
	default:
		f.values[name], err = f.scalar(name, value)
	}
	return err
}

func (f *file) items(name string, sequence *yaml.Node) (items []string, fault error) {
	for _, node := range sequence.Content {
		item, err := f.scalar("each item of "+name, node)
		items = append(items, item)
		fault = cmp.Or(fault, err)
	}
	return items, fault
}

func (f *file) peers(sequence *yaml.Node) (peers []Peer, fault error) {
	if sequence.Kind != yaml.SequenceNode {
		return nil, f.errorAt(sequence, `peers takes a list, whose items begin with "- name:"`)
	}
	peers = make([]Peer, len(sequence.Content))
	for i, item := range sequence.Content {
		p := &peers[i]
		if item = resolve(item); item.Kind == yaml.ScalarNode {
			p.Name, p.Address, _ = strings.Cut(item.Value, "=")
			continue
		}
		fields := map[string]*string{"name": &p.Name, "address": &p.Address, "libvirt-uri": &p.LibvirtURI}
		err := f.eachEntry(item, []string{"name", "address", "libvirt-uri"}, map[string]int{}, func(name string, value *yaml.Node) (err error) {
			*fields[name], err = f.scalar(name, value)
			return err
		})
		fault = cmp.Or(fault, err)
	}
	return peers, fault
}
