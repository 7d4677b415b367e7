package stream_test

import (
	"bytes"
	"slices"
	"testing"

	"github.com/qrdma/qrdma-proxy/stream"
)

// tag returns one of VFIO's.
func tag(n uint64) uint64 { return 0xffffffffef100000 + n }

func vfioStart(id uint32, name string, instance uint32) []byte {
	return cat(start, id, str8(name), instance, uint32(1), tag(3), tag(1), footer(id))
}

func vfioData(data string) []byte { return cat(tag(4), uint64(len(data)), data) }

func backupState(id uint32, data string) []byte {
	return cat(named(start, id, "pbs-state", 1), uint64(len(data)), data, footer(id))
}

var (
	// ramPart has one zero page, in the second block.
	ramPart = cat(part, uint32(ramID), uint64(4096|zero), str8("rom"), 0, pause)
	// inVFIO ends inside a device's PART.
	inVFIO = cat(setUp, vfioStart(5, "0000:00:03.0/vfio", 0), part, uint32(5))
)

func TestRAMIsFoundBehindOtherSections(t *testing.T) {
	// A guest may get this into a device's state. It is longer than any record.
	forged := string(bytes.Repeat(cat(tag(1), footer(5), footer(4), part, uint32(ramID), uint64(zero), str8("ram"), 0), 3000))
	for name, before := range map[string][]byte{
		"a VFIO device that has nothing to say": cat(inVFIO, tag(1), footer(5)),
		"one with several pieces of data":       cat(inVFIO, vfioData("one"), vfioData("two"), tag(1), footer(5)),
		"one with empty data, as in QEMU 7.2":   cat(inVFIO, vfioData(""), tag(1), footer(5)),
		"one that has sent its initial data":    cat(inVFIO, vfioData("one"), tag(5), footer(5)),
		"one whose data looks like sections":    cat(inVFIO, vfioData(forged), tag(1), footer(5)),
		"one that ends before RAM does":         cat(inVFIO, tag(1), footer(5), end, uint32(5), vfioData("last"), tag(1), footer(5)),
		"one that starts before RAM does":       cat(pc, vfioStart(5, "vfio", 0), ramStart, twoBlocks, pause),
		"several of one name": cat(setUp, vfioStart(5, "vfio", 0), vfioStart(6, "vfio", 1), vfioStart(7, "vfio", 1<<31),
			part, uint32(7), tag(1), footer(7), part, uint32(5), tag(1), footer(5)),
		"Proxmox's state":                cat(setUp, backupState(4, "state")),
		"an empty one":                   cat(setUp, backupState(4, "")),
		"one that looks like sections":   cat(setUp, backupState(4, forged)),
		"one that comes before RAM does": cat(pc, backupState(4, "state"), ramStart, twoBlocks, pause),
	} {
		t.Run(name, func(t *testing.T) {
			data := cat(before, ramPart)
			for _, step := range []int{1, 7, len(data)} {
				records := parseInSteps(data, step)
				if last(records).Kind == stream.Opaque {
					t.Fatalf("in reads of %d bytes, parsing ends", step)
				}
				pages := slices.DeleteFunc(records, func(r stream.Record) bool { return !isPage(r) })
				if len(pages) != 1 || pages[0].Block != 1 || pages[0].Offset != 4096 {
					t.Errorf("in reads of %d bytes, %d pages are found, and not just RAM's one", step, len(pages))
				}
			}
			wantBytes(t, strip(data, ofBlock(0)), data)
		})
	}
}

func TestWhatIsNotKnownOfOtherSectionsIsOpaque(t *testing.T) {
	for name, c := range map[string]struct {
		good, bad []byte
		reason    string
	}{
		"a later version of VFIO":        {setUp, named(start, 5, "vfio", 2), `"vfio"`},
		"a device's FULL section":        {setUp, named(full, 5, "vfio", 1), `"vfio"`},
		"a device under RAM's id":        {setUp, vfioStart(ramID, "vfio", 0), `"vfio"`},
		"two devices under one id":       {cat(setUp, vfioStart(5, "vfio", 0)), vfioStart(5, "vfio", 1), `"vfio"`},
		"a device's configuration":       {inVFIO, cat(tag(2)), "tag 0xffffffffef100002"},
		"the signal to load that":        {inVFIO, cat(tag(6)), "tag 0xffffffffef100006"},
		"a later tag behind data":        {cat(inVFIO, vfioData("one")), cat(tag(7)), "tag 0xffffffffef100007"},
		"a set-up with data":             {inVFIO, cat(tag(3), vfioData("one")), "set-up"},
		"more behind the initial data":   {cat(inVFIO, tag(5)), cat(tag(1), footer(5)), "no footer"},
		"a later version of pbs-state":   {setUp, named(start, 4, "pbs-state", 2), "pbs-state"},
		"pbs-state twice":                {cat(setUp, backupState(4, "")), backupState(6, ""), "pbs-state"},
		"a PART of pbs-state":            {cat(setUp, backupState(4, "")), cat(part, uint32(4), uint64(0), footer(4)), "goes on"},
		"an empty END of pbs-state":      {cat(setUp, backupState(4, "")), cat(end, uint32(4), footer(4)), "goes on"},
		"more than pbs-state has stated": {cat(setUp, named(start, 4, "pbs-state", 1), uint64(1), 0), cat(0, footer(4)), "no footer"},
	} {
		t.Run(name, func(t *testing.T) { wantOpaque(t, c.good, c.bad, c.reason) })
	}
}

func TestTheSectionsAreBounded(t *testing.T) {
	data := cat(setUp)
	for device := range uint32(1023) {
		data = append(data, vfioStart(10+device, "vfio", device)...)
	}
	wantOpaque(t, data, vfioStart(9, "vfio", 1023), "more than 1024 sections")
}

func TestTheEndOfADevicesInitialDataAsksForAReply(t *testing.T) {
	if _, records := parse(cat(inVFIO, tag(5))); last(records).Kind != stream.Command {
		t.Errorf("the last record is %v", last(records))
	}
}

func TestGigabytesOfADevicePassInPieces(t *testing.T) {
	const size uint64 = 5<<30 + 1
	p, _ := parse(cat(inVFIO, tag(4), size))
	buffer := make([]byte, 1<<20)
	for left := size; left > 0; {
		r, err := p.Next(buffer)
		if n := uint64(len(r.Raw)); err != nil || r.Kind != stream.Framing || n == 0 || n > min(left, stream.MaxRecord) {
			t.Fatalf("with %d bytes left, a record of kind %d has %d: %v", left, r.Kind, n, err)
		}
		left -= uint64(len(r.Raw))
	}
	if r, err := p.Next(cat(tag(1), footer(5))); err != nil || len(r.Raw) != 8 {
		t.Errorf("behind the data, got %v, %v", r, err)
	}
}
