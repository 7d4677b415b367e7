package qemusim

import (
	"bytes"
	"net"
	"slices"
	"testing"
	"testing/synctest"
)

// migrate joins a source and a destination with nothing between them.
func migrate(t *testing.T, s *Stream) (l *Loader, err error) {
	l = &Loader{Config: s.Config, Memory: s.NewMemory()}
	synctest.Test(t, func(t *testing.T) {
		conns, loaded := make(chan Conn, 1+s.Multifd), make(chan error)
		go func() { loaded <- l.Load(t.Context(), func() (Conn, error) { return <-conns, nil }) }()
		replies, played := s.Play(t.Context(), func() (Conn, error) {
			near, far := net.Pipe()
			conns <- far
			return near, nil
		})
		if err = <-loaded; err == nil && (played != nil || !bytes.Equal(replies, l.Replies)) {
			t.Errorf("the source ends with %v and the replies %x, want %x", played, replies, l.Replies)
		}
	})
	return l, err
}

func TestTheLoaderArrivesAtWhatTheGeneratorMeant(t *testing.T) {
	for seed := range uint64(300) {
		s := Generate(Random(seed))
		l, err := migrate(t, s)
		if err == nil {
			err = l.Check(s)
		}
		if err == nil {
			err = s.CheckMemory(l.Memory)
		}
		if err != nil {
			t.Fatalf("%+v: %v", s.Config, err)
		}
	}
}

func TestASeedDecidesTheStream(t *testing.T) {
	first, again, other := Generate(Random(1)), Generate(Random(1)), Generate(Random(2))
	if !bytes.Equal(first.Channel(0), again.Channel(0)) || bytes.Equal(first.Channel(0), other.Channel(0)) {
		t.Error("streams must be equal just where their seeds are")
	}
}

func TestALostPacketShowsInTheMemory(t *testing.T) {
	s := Generate(Config{Blocks: []Block{{Name: "ram", Pages: 8}}, Multifd: 1})
	s.writes = slices.DeleteFunc(s.writes, func(w write) bool { return w.channel == 1 && len(w.data) > s.PageSize })
	l, err := migrate(t, s)
	if err != nil || s.CheckMemory(l.Memory) == nil {
		t.Errorf("the load ends with %v, and the memory passes for the guest's", err)
	}
}
