package rdma

import (
	"encoding/binary"
	"errors"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
)

// Each end keeps receive buffers, or slots, posted. A SEND begins with the credits that it
// returns (u16), its kind (u8), a zero, and how far its sender has read the road (u32).
const (
	sendHeader = 8

	kindCredits = 0
	kindMessage = 1
	kindOnRoad  = 2 // u32: the length of the next message on the road
	kindWish    = 3 // u32: the size of road that the dialling end would like
	kindGrant   = 4 // a grant

	// The dialling end has fewSlots, and so does the other for a peer that is not wide.
	fewSlots, mostSlots = 16, 512

	smallSlot  = fabric.MinMessage + sendHeader
	mediumSlot = 16<<10 + 512
	largeSlot  = 64<<10 + 512

	// rejectMark tells a reason of ours from other bytes in a rejection.
	rejectMark = "QRDM"
)

// grant answers a wish. A size of 0 refuses it.
type grant struct {
	Size, Key uint32
	Addr      uint64
}

// terms open the private data, and describe the accepting end. That may lower what it is asked for.
type terms struct {
	slots, slotSize int
	// ackTimeout is an exponent, or 0 for a peer that is not wide.
	ackTimeout uint8
}

// wish returns the terms for a path.
func wish(options fabric.Options, rate uint64, tight bool) terms {
	const usualBatch = 512 << 10
	switch {
	case !options.Wide && tight:
		return terms{slots: fewSlots, slotSize: mediumSlot}
	case !options.Wide:
		return terms{slots: fewSlots, slotSize: largeSlot}
	}
	// Each batch on its way takes a slot, and one lane may have to fill the link.
	slots := int(min(options.Window(rate)/usualBatch, mostSlots))/fewSlots*fewSlots + fewSlots
	return terms{slots, smallSlot, ackTimeout(options.RoundTrip)}.afforded(tight)
}

func (t terms) afforded(tight bool) terms {
	if tight {
		t.slots, t.slotSize = fewSlots, min(t.slotSize, mediumSlot)
	}
	t.slots, t.slotSize = min(t.slots, mostSlots), min(t.slotSize, largeSlot)
	return t
}

// ackTimeout is how long the device waits before it sends again. A last packet that is lost
// adds that to the downtime, and rdma_cm's own is half a second or more.
func ackTimeout(roundTrip time.Duration) (exponent uint8) {
	const unit, least, most, margin = 4096 * time.Nanosecond, 14, 22, 8
	for exponent = least; exponent < most && unit<<exponent < margin*roundTrip; {
		exponent++
	}
	return exponent
}

// append adds the greeting or its answer. Wide terms have a first byte that is not 0.
func (t terms) append(greeting []byte) []byte {
	word := uint32(t.slotSize)
	if t.ackTimeout != 0 {
		word |= uint32(t.slots/fewSlots)<<24 | uint32(t.ackTimeout)<<16
	}
	return append(binary.BigEndian.AppendUint32(nil, word), greeting...)
}

func cutTerms(data []byte) (t terms, greeting []byte, err error) {
	const longestTimeout = 31
	if len(data) >= 4 && data[0] == 0 {
		t = terms{slots: fewSlots, slotSize: int(binary.BigEndian.Uint32(data))}
	} else if len(data) >= 4 && data[1] > 0 && data[1] <= longestTimeout {
		t = terms{int(data[0]) * fewSlots, int(binary.BigEndian.Uint16(data[2:])), data[1]}
	}
	if t.slotSize < smallSlot || t.ackTimeout != 0 && t.slotSize != smallSlot {
		return t, nil, errors.New("the private data is not a qrdma-proxy's")
	}
	return t, data[4:], nil
}
