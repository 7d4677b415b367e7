package simulation

import (
	"slices"
	"time"
)

func (w *world) hasReached(m milestone) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.reached[m]
}

func (w *world) reach(m milestone) {
	w.mu.Lock()
	w.reached[m] = true
	w.mu.Unlock()
	w.carried()
}

// carried counts a post toward each fault whose milestone has passed.
func (w *world) carried() {
	w.mu.Lock()
	defer w.mu.Unlock()
	for i := range w.waiting {
		if f := &w.waiting[i]; w.reached[f.From] {
			if f.After--; f.After == -1 {
				w.struck = append(w.struck, f.Kind)
				w.strikes.Go(func() { w.strike(i) })
			}
		}
	}
}

func (w *world) strike(index int) {
	f, random := w.Faults[index], w.generator(7, index)
	time.Sleep(time.Duration(random.Float64() * float64(w.Latency)))
	w.log("fault").Info(string(f.Kind))
	all := func(int) bool { return true }
	switch f.Kind {
	case reset, strand, silence:
		w.link.cut(f.Kind, func(int) bool { return !f.Some || random.IntN(2) == 0 })
	case cutPoolLane:
		w.link.pool.cutOne(random)
	case outage:
		w.link.countDown(outage, 1)
		w.link.cut(reset, all)
		time.Sleep(time.Duration(random.IntN(400)) * time.Millisecond)
		w.link.countDown(outage, -1)
	case blackHole:
		w.link.countDown(blackHole, 1)
		w.link.cut(silence, all)
		time.Sleep(time.Duration(4000+random.IntN(3000)) * time.Millisecond)
		w.link.countDown(blackHole, -1)
	case loseDevice:
		w.link.rdma.Remove(int(w.Guest.Seed) % max(w.Devices, 1))
	case loseRDMA:
		for device := range max(w.Devices, 1) {
			w.link.rdma.Remove(device)
		}
	case loseLink:
		w.link.countDown(pick(random, outage, blackHole), 1)
		w.link.cut(pick(random, reset, silence), all)
	default:
		w.stop[f.Kind]()
	}
}

func (w *world) suffered(kinds ...kind) bool {
	return slices.ContainsFunc(w.struck, func(k kind) bool { return slices.Contains(kinds, k) })
}
