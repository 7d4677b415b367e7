package cli

import (
	"encoding/json"
	"fmt"
	"os"
	"reflect"
	"testing"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// Release 1.0.0 wrote these files, and users keep such ones: never change them.
func TestTheStateOfRelease1OpensWhole(t *testing.T) {
	n := newNetwork(t)
	lab.Check(t, os.CopyFS(n.dir+"/state", os.DirFS("testdata/state-1.0.0")))
	var history struct{ Data []map[string]any }
	var addresses struct{ Data map[string][]string }
	for name, into := range map[string]any{"history.json": &history, "addresses.json": &addresses} {
		text, err := os.ReadFile(n.dir + "/state/" + name)
		lab.Check(t, err)
		lab.Check(t, json.Unmarshal(text, into))
	}

	// The peer cannot be reached, so only the file tells its other addresses.
	n.configure("redirect: true\npeers: [hostb=192.0.2.2]")
	n.proxy("serve").AwaitLog("msg=listening")
	p := n.proxy("status", "--json")
	p.Expect(0)
	var status struct {
		Migrations []map[string]any
		Redirect   []struct{ Addresses []string }
	}
	lab.Check(t, json.Unmarshal([]byte(p.Output()), &status))
	if len(status.Migrations) != 2 || len(status.Redirect) != 1 {
		t.Fatalf("the status is %s", p.Output())
	}
	for i, stored := range history.Data {
		for field, want := range stored {
			if got := status.Migrations[i][field]; !reflect.DeepEqual(got, want) {
				t.Errorf("%s of migration %d is %v, and was %v", field, i, got, want)
			}
		}
	}
	if got, want := fmt.Sprint(status.Redirect[0].Addresses), fmt.Sprint(addresses.Data["hostb"]); got != want {
		t.Errorf("the addresses are %s, and were %s", got, want)
	}
}
