package watch

import "encoding/binary"

// FencePing is the value of the first fence's PING, and each further fence takes the next.
// QEMU gives them no meaning.
const FencePing = 'q'

const (
	pingCommand = "\x08\x00\x02\x00\x04" // a value follows
	runCommand  = "\x08\x00\x05\x00\x00"
)

// AppendFence appends what makes QEMU say that it has loaded all that came before. It
// belongs between two RAM records. A command cannot stand there, so the fence ends the
// section, has the PING, and begins another part of the section.
func AppendFence(dst []byte, section, ping uint32) []byte {
	dst = append(AppendPartEnd(dst, section), pingCommand...)
	return AppendPart(binary.BigEndian.AppendUint32(dst, ping), section)
}

// AppendPart appends the beginning of one more part of the RAM section.
func AppendPart(dst []byte, section uint32) []byte {
	const sectionPart = 0x02
	return binary.BigEndian.AppendUint32(append(dst, sectionPart), section)
}

// AppendPartEnd appends the end of such a part, with its footer.
func AppendPartEnd(dst []byte, section uint32) []byte {
	const endOfSection = 0x10
	dst = binary.BigEndian.AppendUint64(dst, endOfSection)
	return binary.BigEndian.AppendUint32(append(dst, sectionFooter), section)
}

// AppendMark appends a RAM record that makes QEMU note a page of the block last named as
// loaded. It is an empty XBZRLE delta, so it touches no memory.
func AppendMark(dst []byte, offset uint64) []byte {
	const deltaInSameBlock, encodingAndLength = 0x60, "\x01\x00\x00"
	return append(binary.BigEndian.AppendUint64(dst, offset|deltaInSameBlock), encodingAndLength...)
}

// SyncPacket returns a multifd SYNC that has no pages.
func SyncPacket(pageSize int) []byte {
	const magicVersionAndFlags, offsetsAt, payload = "\x11\x22\x33\x44\x00\x00\x00\x01\x00\x00\x00\x01", 320, 512 << 10
	packet := make([]byte, offsetsAt+8*(payload/pageSize))
	copy(packet, magicVersionAndFlags)
	return packet
}
