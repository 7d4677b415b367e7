//go:build cgo

package rdma

import (
	"encoding/binary"
	"errors"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/fabric/memlock"
)

// Each end posts this many receive buffers, or slots. A message begins with the
// credits that it returns (u16), its kind (u8) and five bytes of zeros.
const (
	slots        = 16
	creditHeader = 8
	kindCredits  = 0
	kindMessage  = 1

	smallSlot  = fabric.MinMessage + creditHeader
	mediumSlot = 16<<10 + 512
	largeSlot  = 64<<10 + 512

	// rejectMark tells a reason of ours from other bytes in a rejection.
	rejectMark = "QRDM"
)

// affordableSlot returns the slot size for messages from the dialling end.
func affordableSlot() int {
	if memlock.Limit() < 64<<20 {
		return mediumSlot
	}
	return largeSlot
}

// Private data is that slot size (u32), and then the greeting or its answer.
func appendPrivateData(slotSize int, greeting []byte) []byte {
	return append(binary.BigEndian.AppendUint32(nil, uint32(slotSize)), greeting...)
}

func cutPrivateData(data []byte) (slotSize int, greeting []byte, err error) {
	if len(data) < 4 || binary.BigEndian.Uint32(data) < smallSlot {
		return 0, nil, errors.New("the private data is not a qrdma-proxy's")
	}
	return int(min(binary.BigEndian.Uint32(data), largeSlot)), data[4:], nil
}
