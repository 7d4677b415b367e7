package journal

import (
	"fmt"
	"os"
	"reflect"
	"sync"
	"testing"
	"time"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Users keep files of this version: never change this text.
const version1 = `{"version":1,"data":[{"name":"vm1","uuid":"u1","peer":"hostb","libvirt_uri":"qemu+ssh://hostb/system","left":"2026-12-31T10:00:00Z",` +
	`"evacuated":true,"defined":true,"autostart":true,"pending":true,"disks":["vda"],"incremental":true,"unsafe":true}]}`

func TestVersion1OpensWhole(t *testing.T) {
	dir := t.TempDir()
	check(t, os.WriteFile(dir+"/evacuation.json", []byte(version1), 0o600))
	got, err := In(dir).Find("u1")
	check(t, err)
	want := Entry{
		Name: "vm1", UUID: "u1", Peer: "hostb", LibvirtURI: "qemu+ssh://hostb/system", Left: time.Date(2026, 12, 31, 10, 0, 0, 0, time.UTC),
		Evacuated: true, Defined: true, Autostart: true, Pending: true, Disks: []string{"vda"}, Incremental: true, Unsafe: true,
	}
	if !reflect.DeepEqual(got, want) || !got.IsAway() {
		t.Errorf("got %+v", got)
	}
}

func TestAFileThatCannotBeReadIsNeverReplaced(t *testing.T) {
	for _, text := range []string{version1[:50], `{"version":2,"data":{}}`} {
		dir := t.TempDir()
		check(t, os.WriteFile(dir+"/evacuation.json", []byte(text), 0o600))
		err := In(dir).Put(Entry{UUID: "u2", Evacuated: true})
		if kept, _ := os.ReadFile(dir + "/evacuation.json"); err == nil || string(kept) != text {
			t.Errorf("%s has become %s, with %v", text, kept, err)
		}
	}
}

func TestWritersAtOnceLoseNothingAndOnlyWhatMattersIsKept(t *testing.T) {
	j := In(t.TempDir())
	var writers sync.WaitGroup
	for i, e := range []Entry{
		{Name: "away", Evacuated: true}, {Name: "back", Evacuated: true, Returned: time.Now()}, {Name: "pending", Pending: true},
		{Name: "long back", Evacuated: true, Returned: time.Now().Add(-2 * keepTime)}, {Name: "migrated"},
	} {
		e.UUID = fmt.Sprint(i)
		writers.Go(func() {
			if err := j.Put(e); err != nil {
				t.Error(err)
			}
		})
	}
	writers.Wait()
	entries, err := j.Entries()
	if check(t, err); len(entries) != 3 || entries[0].Name != "away" || entries[1].Name != "back" || entries[2].Name != "pending" {
		t.Errorf("the entries are %+v", entries)
	}
}
