//go:build cgo

package verbs

// #include "shim.h"
import "C"

type protectionDomain struct{ pd *C.struct_ibv_pd }

func (d device) NewProtectionDomain() (ProtectionDomain, error) {
	d.avoidBadOffset() // every queue has a domain first
	pd, errno := C.ibv_alloc_pd(d.context)
	if pd == nil {
		return nil, check("ibv_alloc_pd", true, errno)
	}
	return protectionDomain{pd}, nil
}

func (p protectionDomain) Close() error { return checkCode("ibv_dealloc_pd", C.ibv_dealloc_pd(p.pd)) }

func (p protectionDomain) Register(mem []byte, access Access) (Region, error) {
	mr, errno := C.shim_register(p.pd, C.uintptr_t(Address(mem)), C.size_t(len(mem)), C.uint(access))
	if mr == nil {
		return Region{}, check("ibv_reg_mr", true, errno)
	}
	return Region{registration{mr}, Address(mem), uint64(len(mem)), uint32(mr.lkey), uint32(mr.rkey)}, nil
}

type registration struct{ mr *C.struct_ibv_mr }

func (r registration) Prefetch(offset uint64, length uint32) error {
	part := C.struct_ibv_sge{addr: C.uint64_t(uintptr(r.mr.addr)) + C.uint64_t(offset), length: C.uint32_t(length), lkey: r.mr.lkey}
	return checkCode("ibv_advise_mr", C.ibv_advise_mr(r.mr.pd, C.IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_WRITE, C.IB_UVERBS_ADVISE_MR_FLAG_FLUSH, &part, 1))
}

func (r registration) Close() error { return checkCode("ibv_dereg_mr", C.ibv_dereg_mr(r.mr)) }
