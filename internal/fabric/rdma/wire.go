package rdma

import (
	"errors"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
)

// Each end keeps receive buffers, or slots, posted. A SEND begins with the credits that it
// returns (u16), its kind (u8) and a zero.
const (
	sendHeader = 4

	kindCredits = 0
	kindMessage = 1

	// The dialling end has fewSlots, for the smallest messages that every fabric carries.
	fewSlots, mostSlots = 16, 512
	// largeMessage has room for 128 KiB of pages. Sizes are multiples of messageUnit.
	largeMessage, messageUnit = 132 << 10, 4 << 10

	// rejectMark tells a reason of ours from other bytes in a rejection.
	rejectMark = "QRDM"
)

// terms open the private data, and describe the accepting end. That may lower what it is asked for.
type terms struct {
	slots      int
	maxMessage int
	ackTimeout uint8 // an exponent
}

// termsFor returns the terms for a path.
func termsFor(options fabric.Options, rate, pinnable uint64) terms {
	// A few connections together must be able to fill the link.
	const fewConnections = 4
	slots := int(options.Window(rate)/fewConnections/largeMessage) + fewSlots
	return terms{slots, largeMessage, ackTimeout(options.RoundTrip)}.within(options, pinnable)
}

// within returns the terms that one end can keep. It takes a small share of what may be pinned,
// which leaves room for the other connections and for the guest.
func (t terms) within(options fabric.Options, pinnable uint64) terms {
	const share = 8
	memory := int(min(options.MaxWindow, pinnable) / share)
	t.maxMessage = max(fabric.MinMessage, min(t.maxMessage, largeMessage, memory/fewSlots/messageUnit*messageUnit))
	t.slots = max(fewSlots, min(t.slots, mostSlots, memory/t.maxMessage)/fewSlots*fewSlots)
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

// append adds the greeting or its answer.
func (t terms) append(greeting []byte) []byte {
	return append([]byte{uint8(t.slots / fewSlots), t.ackTimeout, uint8(t.maxMessage / messageUnit), 0}, greeting...)
}

func cutTerms(data []byte) (t terms, greeting []byte, err error) {
	const size, longestTimeout = 4, 31
	if len(data) >= size {
		t = terms{slots: int(data[0]) * fewSlots, ackTimeout: data[1], maxMessage: int(data[2]) * messageUnit}
	}
	if t.slots == 0 || t.ackTimeout == 0 || t.ackTimeout > longestTimeout || t.maxMessage < fabric.MinMessage || t.maxMessage > largeMessage {
		return t, nil, errors.New("the private data is not a qrdma-proxy's")
	}
	return t, data[size:], nil
}
