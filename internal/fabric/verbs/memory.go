//go:build cgo

package verbs

// #include "shim.h"
import "C"

import (
	"syscall"
	"unsafe"
)

// Access is a set of rights to registered memory.
type Access uint

// The rights. With none, the device may only read the memory, for sending.
const (
	LocalWrite  Access = C.IBV_ACCESS_LOCAL_WRITE
	RemoteWrite Access = C.IBV_ACCESS_LOCAL_WRITE | C.IBV_ACCESS_REMOTE_WRITE
	OnDemand    Access = C.IBV_ACCESS_ON_DEMAND
)

// ProtectionDomain ties memory regions to the queue pairs that may use them.
type ProtectionDomain struct{ pd *C.struct_ibv_pd }

// NewProtectionDomain allocates a protection domain.
func (d Device) NewProtectionDomain() (*ProtectionDomain, error) {
	pd, errno := C.ibv_alloc_pd(d.context)
	if pd == nil {
		return nil, check("ibv_alloc_pd", true, errno)
	}
	return &ProtectionDomain{pd}, nil
}

// Close frees the domain. Its regions and queue pairs must be closed.
func (p *ProtectionDomain) Close() { C.ibv_dealloc_pd(p.pd) }

// Region is registered memory.
type Region struct {
	mr                  *C.struct_ibv_mr
	Addr                uint64
	LocalKey, RemoteKey uint32
}

// Address returns where mem begins.
func Address(mem []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(mem)))) }

// Register registers mem, which must not be the Go heap's.
func (p *ProtectionDomain) Register(mem []byte, access Access) (*Region, error) {
	mr, errno := C.shim_register(p.pd, C.uintptr_t(Address(mem)), C.size_t(len(mem)), C.uint(access))
	if mr == nil {
		return nil, check("ibv_reg_mr", true, errno)
	}
	return &Region{mr, Address(mem), uint32(mr.lkey), uint32(mr.rkey)}, nil
}

// Prefetch asks the device to fault in part of an on-demand region, if it can.
func (r *Region) Prefetch(offset uint64, length uint32) {
	C.shim_prefetch(r.mr, C.uint64_t(offset), C.uint32_t(length))
}

// Close deregisters the region.
func (r *Region) Close() error {
	rc := C.ibv_dereg_mr(r.mr)
	return check("ibv_dereg_mr", rc != 0, syscall.Errno(rc))
}
