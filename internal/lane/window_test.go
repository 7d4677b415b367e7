package lane

import (
	"testing"
	"testing/synctest"
	"time"
)

// The link is a model: it takes so long for each batch, and then a round trip.
func TestATightWindowFillsTheLinkAndQueuesLittle(t *testing.T) {
	for name, link := range map[string]struct{ perBatch, roundTrip time.Duration }{
		"a slow link":        {10 * time.Millisecond, time.Millisecond},
		"a gigabit":          {time.Millisecond, 200 * time.Microsecond},
		"a long gigabit":     {time.Millisecond, 10 * time.Millisecond},
		"a fast, short link": {100 * time.Microsecond, 100 * time.Microsecond},
	} {
		synctest.Test(t, func(t *testing.T) {
			const batches = 2000
			type flight struct {
				*Batch
				acked time.Time
			}
			w, began := window{size: minTight, tight: true}, time.Now()
			var queue []flight
			var waited time.Duration
			for free, sent := began, 0; sent < batches; {
				if len(queue) >= w.size {
					time.Sleep(time.Until(queue[0].acked))
					w.adapt(queue[0].Batch)
					queue = queue[1:]
					continue
				}
				wait := max(time.Until(free), 0)
				waited, free = waited+wait, time.Now().Add(wait+link.perBatch)
				queue = append(queue, flight{&Batch{size: TightBatch, queued: time.Now(), behind: len(queue)}, free.Add(link.roundTrip)})
				sent++
			}
			busy := float64(batches*link.perBatch) / float64(time.Since(began))
			if limit := 2*link.perBatch + link.roundTrip/2; busy < 0.85 || waited/batches > limit {
				t.Errorf("%s is busy for %.2f of the time, and a batch waits %v for it", name, busy, waited/batches)
			}
		})
	}
}
