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

	// The dialling end has fewSlots.
	fewSlots, mostSlots = 16, 512

	slotSize = fabric.MinMessage + sendHeader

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
	slots      int
	ackTimeout uint8 // an exponent
}

// wish returns the terms for a path.
func wish(options fabric.Options, rate uint64, tight bool) terms {
	const usualBatch = 512 << 10
	// Each batch on its way takes a slot, and one lane may have to fill the link.
	slots := int(min(options.Window(rate)/usualBatch, mostSlots))/fewSlots*fewSlots + fewSlots
	return terms{slots, ackTimeout(options.RoundTrip)}.afforded(tight)
}

func (t terms) afforded(tight bool) terms {
	if tight {
		t.slots = fewSlots
	}
	t.slots = min(t.slots, mostSlots)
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

// append adds the greeting or its answer. The slot size is fixed, and tells these terms from other bytes.
func (t terms) append(greeting []byte) []byte {
	head := []byte{uint8(t.slots / fewSlots), t.ackTimeout}
	return append(binary.BigEndian.AppendUint16(head, slotSize), greeting...)
}

func cutTerms(data []byte) (t terms, greeting []byte, err error) {
	const longestTimeout = 31
	if len(data) < 4 || data[0] == 0 || data[1] == 0 || data[1] > longestTimeout || binary.BigEndian.Uint16(data[2:]) != slotSize {
		return t, nil, errors.New("the private data is not a qrdma-proxy's")
	}
	return terms{int(data[0]) * fewSlots, data[1]}, data[4:], nil
}
