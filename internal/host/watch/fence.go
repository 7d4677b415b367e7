package watch

import "encoding/binary"

// FencePing is the value of the fence's PING. QEMU gives it no meaning.
const FencePing = 'q'

const (
	pingCommand = "\x08\x00\x02\x00\x04" // a value follows
	runCommand  = "\x08\x00\x05\x00\x00"
)

// AppendFence appends what makes QEMU say that it has loaded all that came before. It
// belongs between two RAM records. A command cannot stand there, so the fence ends the
// section, has the PING, and begins another part of the section.
func AppendFence(dst []byte, section uint32) []byte {
	const endOfSection, sectionPart = 0x10, 0x02
	dst = binary.BigEndian.AppendUint64(dst, endOfSection)
	dst = binary.BigEndian.AppendUint32(append(dst, sectionFooter), section)
	dst = binary.BigEndian.AppendUint32(append(dst, pingCommand...), FencePing)
	return binary.BigEndian.AppendUint32(append(dst, sectionPart), section)
}

// SyncPacket returns a multifd SYNC that has no pages.
func SyncPacket(pageSize int) []byte {
	const magicVersionAndFlags, offsetsAt, payload = "\x11\x22\x33\x44\x00\x00\x00\x01\x00\x00\x00\x01", 320, 512 << 10
	packet := make([]byte, offsetsAt+8*(payload/pageSize))
	copy(packet, magicVersionAndFlags)
	return packet
}
