package fabrictest

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
)

const page = 4096

type pairTest struct {
	name string
	test func(*testing.T, Pair)
}

// TestMessages checks the messages of a fabric's connections, in the clear and encrypted.
func TestMessages(t *testing.T, open Open) {
	for _, c := range []pairTest{
		{"messages of every size cross in order, both ways at once", messagesCross},
		{"the accepting end may be the first to post", farPostsFirst},
		{"a message that is too large is refused", largeMessage},
		{"messages in pieces of every kind cross whole", inPieces},
		{"Abort unblocks both calls, and the peer notices", abort},
	} {
		t.Run(c.name, func(t *testing.T) { c.test(t, open(t)()) })
		t.Run(c.name+", encrypted", func(t *testing.T) { c.test(t, open(t)().encrypted("lane", "lane")) })
	}
	t.Run("another connection's record does not open", func(t *testing.T) {
		p := open(t)().encrypted("lane", "another")
		check(t, p.Near.Post(nil, [][]byte{[]byte("replayed")}))
		if err := Failure(t, p.Far); !errors.Is(err, fabric.ErrForged) {
			t.Fatalf("it gives %v", err)
		}
	})
	t.Run("an encrypted connection takes no write", func(t *testing.T) {
		p := open(t)().encrypted("lane", "lane")
		if p.Near.Post([]fabric.Write{{Data: [][]byte{{1}}}}, nil) == nil {
			t.Fatal("it was taken")
		}
		p.Deliver(t)
	})
}

func (p Pair) encrypted(near, far string) Pair {
	p.Near.Encrypt(fabric.NewRecords([]byte("secret"), near, true))
	p.Far.Encrypt(fabric.NewRecords([]byte("secret"), far, false))
	return p
}

// TestConns checks the connections and domains of a fabric that has writes.
func TestConns(t *testing.T, open Open) {
	TestMessages(t, open)
	for _, c := range []pairTest{
		{"a write is gathered from more pieces than a request holds", gather},
		{"a post takes the most writes", mostWrites},
		{"a write takes the most bytes", largestWrite},
		{"writes to the same place land in order", overwrite},
		{"on-demand memory takes writes", onDemand},
		{"a write beyond its region breaks the connection", beyondRegion},
		{"a write with a closed key breaks the connection", closedKey},
		{"no write lands once Revoke has returned", revoke},
		{"no write lands once Abort has returned", func(t *testing.T, p Pair) { fence(t, p, p.Far.Abort) }},
	} {
		t.Run(c.name, func(t *testing.T) { c.test(t, open(t)()) })
	}
	t.Run("one registration serves all of a domain's connections", func(t *testing.T) { shared(t, open(t)) })
	t.Run("a key is of no use in another domain", func(t *testing.T) {
		ours, theirs := open(t)(), open(t)()
		mem, region := theirs.Register(t, page, fabric.Pinned)
		refused(t, ours, mem, At(region, 0, ours.Expose(t, page)))
	})
}

func expect(conn fabric.Conn, want []byte) error {
	got, err := conn.Receive()
	if err == nil && !bytes.Equal(got, want) {
		err = fmt.Errorf("received %d bytes %.16x, and not %d bytes %.16x", len(got), got, len(want), want)
	}
	return err
}

func same(t *testing.T, got, want []byte) {
	t.Helper()
	if !bytes.Equal(got, want) {
		t.Fatal("the memory is not what was written")
	}
}

// messagesCross sends many times what any receive queue holds, so credits must flow.
func messagesCross(t *testing.T, p Pair) {
	const count = 200
	message := func(into []byte, n int, from fabric.Conn) []byte {
		size := n
		if n%50 == 1 {
			size = from.MaxMessage()
		}
		for into = into[:0]; len(into) < size; {
			into = binary.BigEndian.AppendUint64(into, uint64(n<<32+len(into)))
		}
		return into[:size]
	}
	var results []<-chan error
	for from, to := range map[fabric.Conn]fabric.Conn{p.Near: p.Far, p.Far: p.Near} {
		if from.MaxMessage() < fabric.MinMessage {
			t.Fatalf("messages may have only %d bytes", from.MaxMessage())
		}
		results = append(results, start(func() (err error) {
			var m []byte // reused, since Post must copy it
			for n := 0; n < count && err == nil; n++ {
				m = message(m, n, from)
				err = from.Post(nil, [][]byte{m[:len(m)/2], m[len(m)/2:]})
			}
			return err
		}), start(func() (err error) {
			for n := 0; n < count && err == nil; n++ {
				err = expect(to, message(nil, n, from))
			}
			return err
		}))
	}
	for _, result := range results {
		check(t, await(t, result))
	}
}

// inPieces sends large messages between small ones.
func inPieces(t *testing.T, p Pair) {
	const size = 1 << 20
	data := make([]byte, size/4)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	random := rand.New(rand.NewPCG(1, 0))
	var messages [][][]byte
	for sent := 0; sent < size; {
		var pieces [][]byte
		for left := []int{100, p.Near.MaxMessage(), random.IntN(p.Near.MaxMessage())}[random.IntN(3)]; left > 0; {
			piece := data[random.IntN(len(data)/2):][:min(left, random.IntN(3*page))]
			pieces, left, sent = append(pieces, piece), left-len(piece), sent+len(piece)
		}
		messages = append(messages, pieces)
	}
	posted := start(func() (err error) {
		for i := 0; i < len(messages) && err == nil; i++ {
			err = p.Near.Post(nil, messages[i])
		}
		return err
	})
	for _, pieces := range messages {
		check(t, await(t, start(func() error { return expect(p.Far, bytes.Join(pieces, nil)) })))
	}
	check(t, await(t, posted))
}

func farPostsFirst(t *testing.T, p Pair) { Pair{Near: p.Far, Far: p.Near}.Deliver(t) }

func largeMessage(t *testing.T, p Pair) {
	if p.Near.Post(nil, [][]byte{make([]byte, p.Near.MaxMessage()), {0}}) == nil {
		t.Fatal("it was taken")
	}
	p.Deliver(t)
}

func gather(t *testing.T, p Pair) {
	const count, gap = 100, 8
	data := p.Expose(t, count*(page+gap))
	mem, region := p.Register(t, (count+2)*page, fabric.Pinned)
	var pieces [][]byte
	for i := range count {
		pieces = append(pieces, data[i*(page+gap)+gap:][:page])
	}
	p.Deliver(t, At(region, page, pieces...))
	same(t, mem[page:][:count*page], bytes.Join(pieces, nil))
	Untouched(t, mem[:page])
	Untouched(t, mem[(count+1)*page:])
}

func mostWrites(t *testing.T, p Pair) {
	const size = 16
	data := p.Expose(t, fabric.MaxWrites*size)
	mem, region := p.Register(t, len(data), fabric.Pinned)
	var writes []fabric.Write
	for at := len(data) - size; at >= 0; at -= size {
		writes = append(writes, At(region, at, data[at:][:size]))
	}
	p.Deliver(t, writes...)
	same(t, mem, data)
}

func largestWrite(t *testing.T, p Pair) {
	data := p.Expose(t, fabric.MaxWrite)
	mem, region := p.Register(t, len(data), fabric.Pinned)
	p.Deliver(t, At(region, 0, data))
	same(t, mem, data)
}

func overwrite(t *testing.T, p Pair) {
	data := p.Expose(t, 3*page)
	mem, region := p.Register(t, page, fabric.Pinned)
	p.Deliver(t, At(region, 0, data[:page]))
	p.Deliver(t, At(region, 0, data[page:2*page]), At(region, 0, data[2*page:]))
	same(t, mem, data[2*page:])
}

func onDemand(t *testing.T, p Pair) {
	data := p.Expose(t, 16*page)
	if !p.Domain.Limits().OnDemand {
		if _, err := p.Domain.Register(Memory(t, page), fabric.OnDemand); err == nil {
			t.Fatal("the device has on-demand paging, and its limits do not say so")
		}
		return
	}
	mem, region := p.Register(t, len(data), fabric.OnDemand)
	check(t, region.Prefetch(0, len(mem)/2))
	p.Deliver(t, At(region, 0, data))
	same(t, mem, data)
}

// refused checks that a write leaves mem alone, and that its message never comes.
func refused(t *testing.T, p Pair, mem []byte, w fabric.Write) {
	t.Helper()
	_ = p.Near.Post([]fabric.Write{w}, nil) // the error may show only later
	if await(t, start(func() error { return expect(p.Far, nil) })) == nil {
		t.Fatal("the message behind the write has arrived")
	}
	Untouched(t, mem)
}

func beyondRegion(t *testing.T, p Pair) {
	mem := Memory(t, 2*page)
	region, err := p.Domain.Register(mem[:page], fabric.Pinned)
	check(t, err)
	refused(t, p, mem[page:], At(region, 1, p.Expose(t, page)))
	check(t, region.Close())
}

func closedKey(t *testing.T, p Pair) {
	mem, region := p.Register(t, page, fabric.Pinned)
	stale := At(region, 0, p.Expose(t, page))
	check(t, region.Close())
	refused(t, p, mem, stale)
}

func revoke(t *testing.T, p Pair) {
	fence(t, p, func() { check(t, p.Domain.Revoke()) })
	if _, err := p.Domain.Register(Memory(t, page), fabric.Pinned); !errors.Is(err, fabric.ErrGone) {
		t.Fatalf("registering after Revoke gives %v", err)
	}
}

// fence calls shut in the middle of a flood of writes.
func fence(t *testing.T, p Pair, shut func()) {
	data := p.Expose(t, 16*page)
	mem, region := p.Register(t, len(data), fabric.Pinned)
	flood := start(func() (err error) {
		for err == nil {
			err = p.Near.Post([]fabric.Write{At(region, 0, data)}, nil)
		}
		return err
	})
	check(t, await(t, start(func() error { return expect(p.Far, nil) })))
	drained := start(func() (err error) {
		for err == nil {
			_, err = p.Far.Receive()
		}
		return err
	})
	shut()
	clear(mem)
	_ = await(t, drained)
	p.Far.Abort()
	_ = await(t, flood)
	Untouched(t, mem)
}

func abort(t *testing.T, p Pair) {
	p.Deliver(t)
	receiving := start(func() error { return expect(p.Near, nil) })
	begun := make(chan error, 1)
	posting := start(func() error { // nobody receives, so this blocks before long
		message := [][]byte{make([]byte, fabric.MinMessage)}
		err := p.Near.Post(nil, message)
		for begun <- err; err == nil; {
			err = p.Near.Post(nil, message)
		}
		return err
	})
	check(t, await(t, begun))
	p.Near.Abort()
	if await(t, receiving) == nil {
		t.Error("Receive has made up a message")
	}
	_, _ = await(t, posting), Failure(t, p.Far)
	p.Near.Abort()
}

func shared(t *testing.T, connect func() Pair) {
	const count = 9 // the most that a migration has by default
	var pairs []Pair
	for range count {
		pairs = append(pairs, connect())
	}
	mem, region := pairs[0].Register(t, count*page, fabric.Pinned)
	for i, p := range pairs {
		data := p.Expose(t, count*page)
		p.Deliver(t, At(region, i*page, data[i*page:][:page]))
		p.Far.Abort()
		same(t, mem[:(i+1)*page], data[:(i+1)*page])
	}
}
