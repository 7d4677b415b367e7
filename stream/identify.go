package stream

import "encoding/binary"

// Channel is what a connection from QEMU turns out to carry.
type Channel uint8

// The kinds of channel.
const (
	ChannelUnknown  Channel = iota // not QEMU's, or postcopy's preempt channel, which has no magic
	ChannelMain                    // the main stream
	ChannelMultifd                 // a multifd channel
	ChannelTLS                     // any channel, under QEMU's own TLS
	ChannelRecovery                // a main channel that resumes a broken postcopy
)

// Identify tells a channel by its first four bytes.
func Identify(first [4]byte) Channel {
	const tlsHandshake, tlsMajor = 0x16, 3
	magic := binary.BigEndian.Uint32(first[:])
	command := binary.BigEndian.Uint16(first[1:])
	switch {
	case magic == mainMagic:
		return ChannelMain
	case magic == multifdMagic:
		return ChannelMultifd
	case first[0] == tlsHandshake && first[1] == tlsMajor:
		return ChannelTLS
	case first[0] == sectionCommand && (command == cmdRecvBitmap || command == cmdPostcopyResume):
		return ChannelRecovery
	}
	return ChannelUnknown
}
