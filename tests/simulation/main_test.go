package simulation

import (
	"os"
	"testing"
)

// lockedMemory sizes the rings and the pinning budget on the in-memory fabric. It is small, so
// that small streams make the rings wrap.
const lockedMemory = 896 << 10

func TestMain(m *testing.M) {
	_ = os.Setenv("GODEBUG", "tracebacklabels=1,"+os.Getenv("GODEBUG"))
	os.Exit(m.Run())
}
