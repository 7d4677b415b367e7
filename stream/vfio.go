package stream

import "bytes"

// Each VFIO device has a section of its own beside RAM's. It is parsed only to find where
// it ends. Its body is a run of tags, which are the same for both of the kernel's protocols.
const (
	vfioVersion = 1

	vfioEnd         = 0xffffffffef100001
	vfioSetUp       = 0xffffffffef100003 // vfioEnd follows
	vfioData        = 0xffffffffef100004 // a size follows, and that many bytes
	vfioInitialSent = 0xffffffffef100005 // it ends the body in the place of vfioEnd
)

// isVFIO says whether a section is a VFIO device's. One on a bus has its path in front.
func isVFIO(name []byte) bool {
	return string(name) == "vfio" || bytes.HasSuffix(name, []byte("/vfio"))
}

func (p *Parser) vfioRecord(c *cursor) Record {
	tag := c.u64()
	var operand uint64
	if tag == vfioSetUp || tag == vfioData {
		operand = c.u64()
	}
	switch {
	case c.short:
		return Record{}
	case tag == vfioEnd, tag == vfioSetUp && operand == vfioEnd:
		p.state = atFooter
	case tag == vfioInitialSent:
		// The destination answers this, and the source does not stop the guest until it has.
		p.state = atFooter
		return Record{Kind: Command}
	case tag == vfioData:
		p.passOver(operand, inVFIO)
	case tag == vfioSetUp:
		return p.giveUp("the set-up of a VFIO device goes on with %#x", operand)
	default:
		// That includes the device's configuration, which has no length.
		return p.giveUp("the state of a VFIO device has the unknown tag %#x", tag)
	}
	return Record{Kind: Framing}
}
