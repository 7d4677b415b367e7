package stream_test

import (
	"bytes"
	"slices"
	"testing"

	"github.com/qrdma/qrdma-proxy/stream"
	"github.com/qrdma/qrdma-proxy/tests/qemusim"
)

// follow parses a stream that may switch to postcopy, as it arrives byte by byte. It
// returns how much of it comes before the package, or -1, and how much is parsed at all.
func follow(data []byte) (p *stream.Parser, packageAt, parsed int) {
	p, packageAt = &stream.Parser{FollowPostcopy: true}, -1
	for arrived := 0; arrived <= len(data); {
		switch r, err := p.Next(data[parsed:arrived]); {
		case err != nil:
			arrived++
		case r.Kind == stream.Opaque:
			return p, packageAt, parsed
		case r.Kind == stream.Package:
			packageAt = parsed
			fallthrough
		default:
			parsed += len(r.Raw)
		}
	}
	return p, packageAt, parsed
}

func TestPostcopyIsFollowedToItsPackage(t *testing.T) {
	const small, huge = uint64(4096), uint64(2 << 20)
	advise, devices := command(3, small|huge, small), "the devices"
	packaged := cat(command(7, uint32(len(devices))), devices)
	list := func(entries ...any) []byte { return cat(2*huge|blockList, cat(entries...)) }
	// The guest has written a package into its memory.
	forged := cat(part, uint32(ramID), uint64(page), str8("a"), bytes.Repeat(packaged, 4096)[:4096], pause)
	for name, before := range map[string][]byte{
		"small pages":                 cat(pc, advise, ramStart, list(str8("a"), huge, str8("b"), huge), pause),
		"huge pages in the first":     cat(pc, advise, ramStart, list(str8("a"), huge, huge, str8("b"), huge), pause),
		"huge pages in the last":      cat(pc, advise, ramStart, list(str8("a"), huge, str8("b"), huge, huge), uint64(flush), pause),
		"a look-alike, and a discard": cat(pc, advise, ramStart, list(str8("a"), huge, str8("b"), huge), pause, forged, command(6, 0, str8("a"), 0)),
		"dirty bitmaps alone":         cat(pc, command(3), ramStart, list(str8("a"), huge, str8("b"), huge), pause, end, uint32(ramID), pause),
	} {
		t.Run(name, func(t *testing.T) {
			p, packageAt, parsed := follow(cat(before, packaged, command(2, uint32(4))))
			if !slices.Equal(p.Blocks(), []stream.Block{{Name: "a", Size: huge}, {Name: "b", Size: huge}}) {
				t.Errorf("the blocks are %v", p.Blocks())
			}
			if packageAt != len(before) || parsed != len(before)+len(packaged) || !p.Facts().Stopped || p.Facts().Opaque != "postcopy has begun" {
				t.Errorf("the package is at %d of %d, parsing ends at %d: %+v", packageAt, len(before), parsed, p.Facts())
			}
			if p, _, _ := follow(cat(before, packaged)); p.Facts().Opaque != "" {
				t.Error("parsing has ended before the source has written past the package")
			}
		})
	}
}

func TestGeneratedStreamsAreFollowedIntoPostcopy(t *testing.T) {
	for seed := range uint64(60) {
		config := qemusim.Random(seed)
		config.Obstacle, config.Rounds, config.Zero = "", 1, 90
		config.EnablePostcopy(true, false)
		var want []stream.Block
		for i, b := range config.Blocks {
			want = append(want, stream.Block{Name: b.Name, Size: uint64(config.Size(i))})
		}
		p, packageAt, _ := follow(qemusim.Generate(config).Channel(0))
		if !slices.Equal(p.Blocks(), want) || packageAt < 0 || p.Facts().Opaque != "postcopy has begun" {
			t.Fatalf("%+v: the blocks are %v, and the facts %+v", config, p.Blocks(), p.Facts())
		}
	}
}

func FuzzFollowPostcopy(f *testing.F) {
	f.Add(cat(pc, command(3, uint64(4096), uint64(4096)), ramStart, twoBlocks, pause, command(7, uint32(1)), 0, 0))
	f.Fuzz(func(t *testing.T, data []byte) {
		if p, packageAt, _ := follow(data[:min(len(data), 4096)]); packageAt >= 0 && !p.Facts().Postcopy {
			t.Fatal("a package is taken from a stream that has not advised of postcopy")
		}
	})
}
