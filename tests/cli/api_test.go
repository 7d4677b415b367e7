package cli

import (
	"flag"
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

const apiFile = "testdata/api.txt"

var addAPI = flag.Bool("add-api", false, "add what is newly exported to "+apiFile)

// A line of the file is a promise: it may never change or go.
func TestTheGoAPIOnlyGrows(t *testing.T) {
	text, err := os.ReadFile(apiFile)
	lab.Check(t, err)
	promised, exported := slices.Collect(strings.Lines(string(text))), exportedAPI(t)
	for _, line := range promised {
		if !slices.Contains(exported, line) {
			t.Error("programs may depend on", line)
		}
	}
	added := slices.DeleteFunc(exported, func(line string) bool { return slices.Contains(promised, line) })
	if *addAPI {
		lab.Check(t, os.WriteFile(apiFile, []byte(strings.Join(slices.Sorted(slices.Values(append(promised, added...))), "")), 0o644))
	} else if len(added) > 0 {
		t.Errorf("unexport this, or promise it with -add-api:\n%s", strings.Join(added, ""))
	}
}

// exportedAPI has a line for each name, field and method of the public packages.
func exportedAPI(t *testing.T) (lines []string) {
	compiled := map[string]string{}
	for line := range strings.Lines(lab.Run(t, "go", "list", "-C", lab.Root(), "-export", "-f", "{{if .Export}}{{.ImportPath}} {{.Export}}{{end}}", "./...")) {
		path, file, _ := strings.Cut(strings.TrimSpace(line), " ")
		compiled[path] = file
	}
	packages := importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) { return os.Open(compiled[path]) })
	for path := range compiled {
		if slices.ContainsFunc(strings.Split(path, "/"), func(part string) bool { return part == "internal" || part == "cmd" || part == "tests" }) {
			continue
		}
		p, err := packages.Import(path)
		lab.Check(t, err)
		for _, name := range p.Scope().Names() {
			if object := p.Scope().Lookup(name); object.Exported() {
				lines = append(lines, describe(p.Name()+"."+name, object)...)
			}
		}
	}
	return lines
}

func describe(name string, object types.Object) (lines []string) {
	add := func(name, what string, typ types.Type) {
		lines = append(lines, fmt.Sprintln(name, what, types.TypeString(typ, (*types.Package).Name)))
	}
	switch object := object.(type) {
	case *types.Const:
		add(name, "= "+object.Val().ExactString(), object.Type())
	case *types.TypeName:
		if fields, isStruct := object.Type().Underlying().(*types.Struct); !isStruct {
			add(name, "type", object.Type().Underlying())
		} else {
			lines = append(lines, name+" type struct\n")
			for field := range fields.Fields() {
				if field.Exported() {
					add(name+"."+field.Name(), "field", field.Type())
				}
			}
		}
		for method := range types.NewMethodSet(types.NewPointer(object.Type())).Methods() {
			if method.Obj().Exported() {
				add(name+"."+method.Obj().Name(), "method", method.Type())
			}
		}
	default:
		add(name, "is", object.Type())
	}
	return lines
}
