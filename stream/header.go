package stream

import "strings"

const maxMachineName = 256

// Machines whose target has 4 KiB pages only. QEMU sends the page size just when
// it exceeds the target's minimum, and that minimum is not in the stream.
var machinesWith4KiBPages = []string{"pc-", "isapc", "microvm", "pseries", "s390-ccw-virtio"}

// Targets with pages of several sizes each have a machine of this name. That of RISC-V, whose
// pages have 4 KiB, is known by its ROM in the block list.
const ambiguousMachine, riscvROM = "virt", "riscv_virt_board.mrom"

func (p *Parser) lacksPageSize() Record {
	return p.giveUp("the page size of machine type %q is not in the stream", p.facts.Machine)
}

// header reads the magic and the configuration as one record, because the
// configuration's end shows only in the byte that follows it.
func (p *Parser) header(c *cursor) Record {
	magic, version, typ := c.u32(), c.u32(), c.u8()
	if c.short {
		return Record{}
	}
	if magic != mainMagic || version != mainVersion {
		return p.giveUp("the stream has magic %#x and version %d", magic, version)
	}
	if typ != sectionConfig {
		return p.giveUp("the stream has no configuration section")
	}
	length := c.u32()
	if length > maxMachineName {
		return p.giveUp("the machine type is %d bytes long", length)
	}
	facts := Facts{Machine: string(c.take(int(length)))}
	for _, prefix := range machinesWith4KiBPages {
		if strings.HasPrefix(facts.Machine, prefix) {
			facts.PageSize = 4096
		}
	}
	for c.peek() == sectionSubsection {
		c.u8()
		name, version := string(c.str8()), c.u32()
		if known := version == 1 && facts.readSubsection(c, name); !known && !c.short {
			return p.giveUp("the configuration has a field %q that the proxy cannot parse", name)
		}
	}
	if c.short {
		return Record{}
	}
	p.facts, p.state = facts, betweenSections
	return Record{Kind: Preamble}
}

func (f *Facts) readSubsection(c *cursor, name string) (known bool) {
	switch name {
	case "configuration/target-page-bits":
		bits := c.u32()
		if bits < minPageBits || bits > maxPageBits {
			return false
		}
		f.PageSize = 1 << bits
	case "configuration/capabilities":
		for n := c.u32(); n > 0; n-- {
			// Any other capability that is listed changes the block list.
			if string(c.str8()) != "x-ignore-shared" {
				return false
			}
			f.IgnoreShared = true
		}
	case "configuration/uuid":
		c.take(16)
	default:
		return false
	}
	return true
}
