package notify

import (
	"context"
	"testing"
)

func TestAWaitThatIsGivenUpLeavesNothingBehind(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	var c Cond
	for range 100 {
		if err := c.Wait(ctx, func() bool { return false }); err == nil {
			t.Fatal("the wait has succeeded")
		}
	}
	if len(c.waiters) != 0 {
		t.Errorf("%d waiters are left", len(c.waiters))
	}
}
