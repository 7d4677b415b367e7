package verbs_test

import (
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

func TestVerbsGuestsMoveToAndFromTheRelease(t *testing.T) {
	d := labDevice(t)
	lab.Long(t)
	for released, current := range map[string]string{"send": "receive", "receive": "send"} {
		t.Run(released+" is the release", func(t *testing.T) {
			p := d.proxies()
			p.Programs = map[string]string{released: lab.Release(t)}
			from := paused(t, lab.Guest{})
			byRDMA(t, move(t, p, from, from.Guest.Await(t)).Report)
		})
		t.Run(current+" requires encryption, so it is TCP", func(t *testing.T) {
			p := lab.Proxies{Programs: map[string]string{released: lab.Release(t)}, Both: []string{"--tls-dir", certificates(t, "127.0.0.1")}}
			*map[string]*[]string{"send": &p.Send, "receive": &p.Receive}[current] = []string{"--require-encryption"}
			from := paused(t, lab.Guest{})
			sender, receiver := p.Start(t, from, from.Guest.Await(t))
			r := lab.Completed(t, sender, receiver)
			if lab.Contains(t, r.TransportReason, "cannot encrypt RDMA"); r.Transport != session.TCP || !r.Encrypted {
				t.Errorf("the report: %+v", r)
			}
		})
	}
}
