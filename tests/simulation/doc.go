// Package simulation runs both proxies between two simulated QEMUs, in one process
// and in virtual time. It proves the logic above the fabric, and nothing about RDMA.
//
// A seed decides the guest, the settings, the delays and the faults. To replay one:
//
//	QRDMA_SEED=1234 go test -race ./tests/simulation -run TestSeeds
//
// QRDMA_SEED may also be a range, such as 0-99999. Go's scheduler still orders what
// happens at one instant, so a failure that depends on that may need -count.
package simulation
