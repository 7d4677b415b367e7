package qemusim

import (
	"bytes"
	"net"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
)

// migrate joins a source and a destination with nothing between them.
func migrate(t *testing.T, s *Stream) (l *Loader, err error) {
	l = &Loader{Config: s.Config, Memory: s.NewMemory()}
	return l, migrateTo(t, s, l)
}

func migrateTo(t *testing.T, s *Stream, l *Loader) (err error) {
	synctest.Test(t, func(t *testing.T) {
		conns, loaded := make(chan Conn, 2+s.Multifd), make(chan error)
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
	return err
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

func TestPostcopyRefusesWhatWouldHarmARealGuest(t *testing.T) {
	eachPage := func(l *Loader, change func(*pageState)) {
		for i := range l.pages[0] {
			change(&l.pages[0][i])
		}
	}
	for name, c := range map[string]struct {
		harm   func(*Loader)
		reason string
	}{
		"a hole under a clean page": {func(l *Loader) {
			l.Switching = func() { eachPage(l, func(p *pageState) { p.exists.Store(false) }) }
		}, "would hang"},
		"a clean page without its mark": {func(l *Loader) {
			l.Switching = func() { eachPage(l, func(p *pageState) { p.received.Store(false) }) }
		}, "recovery would fail"},
		"a discarded page that somebody has touched": {func(l *Loader) {
			l.Postcopy = func() { l.Allocate(0, 0, l.Config.Size(0)) }
		}, "exists already"},
	} {
		t.Run(name, func(t *testing.T) {
			config := Config{Blocks: []Block{{Name: "ram", Pages: 100}}, Rounds: 2, Dirty: 30}
			config.EnablePostcopy(true, false)
			s := Generate(config)
			l := &Loader{Config: s.Config, Memory: s.NewMemory()}
			c.harm(l)
			if err := migrateTo(t, s, l); err == nil || !strings.Contains(err.Error(), c.reason) {
				t.Errorf("the load ends with %v", err)
			}
		})
	}
}

func TestTheAdviceOfPostcopyEmptiesTheMemory(t *testing.T) {
	config := Config{Blocks: []Block{{Name: "ram", Pages: 8}}}
	config.EnablePostcopy(false, false)
	s := Generate(config)
	l := &Loader{Config: s.Config, Memory: [][]byte{bytes.Repeat([]byte{1}, s.Size(0))}}
	var lastByte []byte // after each record
	l.Loaded = func() { lastByte = append(lastByte, l.Memory[0][s.Size(0)-1]) }
	if err := migrateTo(t, s, l); err != nil || lastByte[0] != 0 {
		t.Errorf("the load ends with %v, and the last byte goes through %x", err, lastByte)
	}
}
