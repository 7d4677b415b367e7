package source

import (
	"testing"
	"time"

	"github.com/qrdma/qrdma-proxy/stream"
)

const (
	pageSize, packetPages = 4096, 128
	packetSize            = pageSize * packetPages
)

// play reads 64 MiB from a QEMU that writes at a rate, and waits while its socket is full.
// It returns how long that takes, and the pause that the pacer has come to.
func (p *pacer) play(now *time.Time, bytesPerSecond, socketSize int) (took, pause time.Duration) {
	began, perPacket := *now, time.Second*packetSize/time.Duration(bytesPerSecond)
	for left := 64 << 20; left > 0; {
		wait := max(p.pause, perPacket)
		*now = now.Add(wait)
		for range max(1, min(int((wait+perPacket/2)/perPacket), socketSize/packetSize)) {
			p.note(stream.Packet{Normal: packetPages, Payload: packetSize}, pageSize, socketSize >= 1<<20, *now)
			left -= packetSize
		}
	}
	return now.Sub(began), p.pause
}

func TestOnlyASlowStreamIsPacedAndItCanSpeedUp(t *testing.T) {
	const slow, fast, roomy = 32 << 20, 2 << 30, 1 << 20
	var p pacer
	now := time.Unix(1, 0)
	if took, pause := p.play(&now, slow, roomy); took != 2*time.Second || pause != time.Second*paceStride/slow {
		t.Errorf("a slow stream takes %v, with pauses of %v", took, pause)
	}
	if took, pause := p.play(&now, fast, roomy); took > 250*time.Millisecond || pause != 0 {
		t.Errorf("once it is fast, it takes %v, with pauses of %v", took, pause)
	}
	if _, pause := p.play(&now, slow, 200<<10); pause != 0 {
		t.Errorf("a small socket would fill in pauses of %v", pause)
	}
}
