package virt

import (
	"testing"

	"libvirt.org/go/libvirtxml"
)

func TestMemoryFollowsLibvirtsChoiceOfBackend(t *testing.T) {
	const cells = "<cpu><numa><cell memory='1' memAccess='shared'/><cell memory='1'/></numa></cpu>"
	for _, c := range []struct {
		name, backing, more string
		shared, privateFile bool
	}{
		{"the default is anonymous", "", "", false, false},
		{"so is an anonymous source", "<source type='anonymous'/>", "", false, false},
		{"a file is private by default", "<source type='file'/>", "", false, true},
		{"private access alone makes a file", "<access mode='private'/>", "", false, true},
		{"a file can be shared", "<source type='file'/><access mode='shared'/>", "", true, false},
		{"a memfd is shared by default", "<source type='memfd'/>", "", true, false},
		{"a private memfd is a file", "<source type='memfd'/><access mode='private'/>", "", false, true},
		{"private huge pages are not relayed", "<hugepages/><access mode='private'/>", "", false, false},
		{"a cell can be shared beside an anonymous one", "", cells, true, false},
		{"a cell can be shared beside a private file", "<source type='file'/>", cells, true, true},
	} {
		t.Run(c.name, func(t *testing.T) {
			var d libvirtxml.Domain
			if err := d.Unmarshal("<domain><memory>2</memory><memoryBacking>" + c.backing + "</memoryBacking>" + c.more + "</domain>"); err != nil {
				t.Fatal(err)
			}
			if m := memoryOf(d); m.Shared != c.shared || m.PrivateFile != c.privateFile {
				t.Errorf("the memory is %+v", m)
			}
		})
	}
}
