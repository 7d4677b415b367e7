package lab

import (
	"bytes"

	"github.com/qrdma/qrdma-proxy/stream"
)

// HoldLoaded is HoldAt for the destination QEMU's word that it has loaded the
// guest, which is the last that libvirt waits for.
func (w *Wire) HoldLoaded() Hold {
	w.At(Message("seal"), func() {})
	return w.hold(func(next []byte, _ int) bool { return bytes.HasSuffix(next, stream.AppendLoaded(nil)) }, true)
}
