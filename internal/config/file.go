package config

import (
	"bytes"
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
	return bytes.ReplaceAll(text, []byte("\u00a0"), []byte(" ")), nil // as pasted from a web page
}

// salvage returns a key's value from a file whose other lines may be anything, or "".
func salvage(path, key string) string {
	text, _ := readText(path)
	for _, line := range bytes.FieldsFunc(text, func(r rune) bool { return r == '\n' || r == '\r' }) {
		var entry map[string]string
		_ = yaml.Unmarshal(line, &entry)
		for name, value := range entry {
			if strings.EqualFold(name, key) {
				return value
			}
		}
	}
	return ""
}

func readFile(path string) (file, error) {
	f := file{path, map[string]any{}, map[string]int{}}
	text, err := readText(path)
	if err != nil {
		return f, err
	}
	if bytes.HasPrefix(bytes.TrimSpace(text), []byte("```")) {
		return f, fmt.Errorf("%s begins with a Markdown fence; remove the lines with ```", path)
	}
	for decoder := yaml.NewDecoder(bytes.NewReader(text)); ; {
		var document yaml.Node
		if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
			return f, nil
		} else if err != nil {
			return f, fmt.Errorf(`%s: %w (indent with spaces, and quote a value that begins with [ or *, as in "[::]:%s")`, path, err, DefaultPort)
		}
		if err := f.eachEntry(document.Content[0], Keys(), f.lines, f.add); err != nil {
			return f, err
		}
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

// eachEntry visits a mapping whose keys must be known, and not yet in seen.
func (f *file) eachEntry(mapping *yaml.Node, known []string, seen map[string]int, visit func(name string, value *yaml.Node) error) error {
	if mapping.Kind != yaml.MappingNode && !isNull(mapping) {
		return f.errorAt(mapping, "expected lines such as %q", known[0]+": value")
	}
	for entry := range slices.Chunk(mapping.Content, 2) {
		name, value := strings.ToLower(entry[0].Value), resolve(entry[1])
		if !slices.Contains(known, name) {
			return f.errorAt(entry[0], "unknown key %q; did you mean %q?", entry[0].Value, Nearest(name, known))
		}
		if line, twice := seen[name]; twice {
			return f.errorAt(entry[0], "%s is set on line %d already", name, line)
		}
		if isNull(value) {
			continue
		}
		seen[name] = entry[0].Line
		if err := visit(name, value); err != nil {
			return err
		}
	}
	return nil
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
		items := make([]string, len(value.Content))
		for i := 0; i < len(items) && err == nil; i++ {
			items[i], err = f.scalar("each item of "+name, value.Content[i])
		}
		f.values[name] = items
	default:
		f.values[name], err = f.scalar(name, value)
	}
	return err
}

func (f *file) peers(sequence *yaml.Node) ([]Peer, error) {
	if sequence.Kind != yaml.SequenceNode {
		return nil, f.errorAt(sequence, `peers takes a list, whose items begin with "- name:"`)
	}
	peers := make([]Peer, len(sequence.Content))
	for i, item := range sequence.Content {
		p := &peers[i]
		if item = resolve(item); item.Kind == yaml.ScalarNode {
			p.Name, p.Address, _ = strings.Cut(item.Value, "=")
			continue
		}
		fields := map[string]*string{"name": &p.Name, "address": &p.Address, "libvirt-uri": &p.LibvirtURI}
		if err := f.eachEntry(item, []string{"name", "address", "libvirt-uri"}, map[string]int{}, func(name string, value *yaml.Node) (err error) {
			*fields[name], err = f.scalar(name, value)
			return err
		}); err != nil {
			return nil, err
		}
	}
	return peers, nil
}
