package ramblocks

import "testing"

// Distrust makes a file system one that another host might share, for a test's time.
func Distrust(t *testing.T, magic uint32) {
	name := localFileSystems[magic]
	delete(localFileSystems, magic)
	t.Cleanup(func() { localFileSystems[magic] = name })
}
