package qmp

import (
	"time"
)

// Impatient makes QEMU seem busy as soon as it keeps a command waiting.
func (m *Monitor) Impatient() { m.patience = 100 * time.Millisecond }
