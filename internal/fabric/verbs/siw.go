//go:build cgo

package verbs

// #include "shim.h"
import "C"

import "sync"

// prepared has a [sync.Once] for each device's context.
var prepared sync.Map

// avoidBadOffset works round a fault of Soft-iWARP. The kernel gives each queue the lowest free
// offset to map it by, and the provider takes one of those, 0x90000, for "none" and fails. So the
// process's first queue is one that covers that offset, and it is never destroyed.
func (d device) avoidBadOffset() {
	const softIWARP, entries = 0x626d74, 1 << 15 // of 32 bytes each
	once, _ := prepared.LoadOrStore(d.context, new(sync.Once))
	once.(*sync.Once).Do(func() {
		var attr C.struct_ibv_device_attr
		if C.ibv_query_device(d.context, &attr) == 0 && attr.vendor_id == softIWARP {
			C.ibv_create_cq(d.context, entries, nil, nil, 0) // without it, only some later queue fails
		}
	})
}
