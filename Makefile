# Each target installs what it lacks, and says so first: see scripts/install-deps.

# make would look for go on its own PATH, so it goes through env.
export PATH := $(CURDIR)/bin/go/bin:$(PATH):/usr/sbin:/sbin
GO := env go
GOLANGCI_LINT := github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.15.0

TIMEOUT := 20m
RACE_SEEDS := 0-249
PROXY := $(CURDIR)/bin/qrdma-proxy
LAB := qemu-7.2 qemu-10.0 qemu-11.1 kernel-odp kernel-6.12 linux-guest prometheus sshd
LINK := -ldflags "$$(scripts/link-flags)"
GO_TEST := QRDMA_TEST_BINARY='$(PROXY)' $(GO) test $(LINK) -count=1

SUITES := verbs-tests libvirt-tests guest-tests unit-tests
WITH_GUESTS = $(shell $(GO) list ./tests/... | grep -vE '/(simulation|qemusim|fabrictest|verbs|libvirt)$$')
WITHOUT_GUESTS = $(shell $(GO) list ./... | grep -vE '/tests/|/(handover|flow)$$') ./tests/simulation ./tests/qemusim ./tests/internal/fabrictest

.PHONY: build demo demo-rdma lab unpack test unit-tests guest-tests libvirt-tests verbs-tests test-long test-hardware iwarp soak bench lint package clean

build:
	@scripts/install-deps build
	$(GO) build $(LINK) -o '$(PROXY)' ./cmd/qrdma-proxy

demo:
	@scripts/install-deps demo
	@$(MAKE) --no-print-directory build
	'$(PROXY)' demo

# The machine's options spare the emulator what it is slow at.
demo-rdma:
	@scripts/install-deps vm
	@$(MAKE) --no-print-directory build
	tests/lab/rdma-vm --kernel "$$(tests/lab/prepare kernel-odp)/kernel-odp" --cpus 1 \
		--qemu -cpu --qemu max,erms=off,la57=off --append 'init_on_alloc=0 norandmaps transparent_hugepage=never' -- \
		sh -ec '"$$@"; echo; "$$@" --require-encryption=false' sh '$(PROXY)' demo --transport rdma

lab:
	@scripts/install-deps test
	@$(MAKE) --no-print-directory -j2 build unpack

unpack:
	@tests/lab/prepare $(LAB) >/dev/null

test: lab
	@$(MAKE) --no-print-directory -k -j3 $(SUITES)

# The long VMs need a core each, or the proxies in them time out. So they come last, when at most the suite of libvirt, which mostly waits, still runs.
test-long: lab
	@scripts/install-deps long
	@tests/lab/prepare siw ganeti firewalld-1.3 firewalld-2.3 qemu-7.2-more qemu-10.0-more qemu-11.1-more >/dev/null
	@QRDMA_TEST_LONG=1 $(MAKE) --no-print-directory -k -j2 $(filter-out verbs-tests,$(SUITES)) verbs-tests TIMEOUT=3h RACE_SEEDS=0-1999

# The suites are the parts of test, and count on lab.
# The race detector would take minutes over the search of the hand-over, the model of the link and the
# largest state files, which have one goroutine, over all of the simulation's seeds, and over its large guests.
unit-tests:
	@$(GO_TEST) -timeout $(TIMEOUT) ./internal/handover ./internal/flow ./internal/daemon/state ./tests/simulation
	@QRDMA_SEED=$(RACE_SEEDS) $(GO_TEST) -race -skip 'Catch(es)?(ABroken|What)|FillsTheLink|StaysSparse|NoFileHoldsUp|LargestHistory|CouldNotBeLoaded' -timeout $(TIMEOUT) $(WITHOUT_GUESTS)

# One package at a time, since two of them change the host's allowance of huge pages.
guest-tests:
	@$(GO_TEST) -p 1 -parallel 4 -timeout $(TIMEOUT) $(WITH_GUESTS)

libvirt-tests:
	@$(GO_TEST) -timeout $(TIMEOUT) ./tests/libvirt

verbs-tests:
	@$(GO_TEST) -timeout $(TIMEOUT) ./tests/verbs

test-hardware: lab
	$(if $(RDMA_ADDR),,$(error give the address of an RDMA device: make test-hardware RDMA_ADDR=ADDRESS))
	$(GO_TEST) -v ./tests/verbs -run TestVerbsHardware

iwarp: lab
	@tests/lab/prepare siw >/dev/null
	QRDMA_TEST_LONG=1 $(GO_TEST) -v -timeout 30m ./tests/verbs -run TestOnSoftIWARP

soak: lab
	QRDMA_SOAK=200 $(GO_TEST) -v -timeout 1h ./tests/libvirt -run TestSoak

# ROWS picks rows by a pattern. Without it, the plot in docs is drawn anew.
bench: lab
	@scripts/install-deps bench
	@tests/lab/prepare real-guest >/dev/null
	$(GO_TEST) -timeout 2h ./tests/bench -run '^$$' -bench 'Migration/$(ROWS)' -benchtime 1x -v \
		$(if $(ROWS),,-args -plot '$(CURDIR)/docs/performance.png')

lint:
	@scripts/install-deps lint
	$(GO) vet ./...
	$(GO) run $(GOLANGCI_LINT) run
	git grep -lE '^#!/bin/(ba)?sh' -- ':!*.go' ':!*.md' | xargs shellcheck

package:
	@scripts/install-deps build
	packaging/build

clean:
	rm -rf bin dist
