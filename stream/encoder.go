package stream

import "encoding/binary"

// Encoder keeps a stream valid when page records are left out of it.
//
// A record may refer to "the block last named" in place of a name. Once records
// are missing, the destination's last block is not the source's, so the Encoder
// follows both and puts names back where they are needed.
type Encoder struct {
	parser    *Parser
	lastBlock int // 1 + the block that the destination last heard named
	scratch   []byte
}

// NewEncoder returns an encoder for the records of p.
func NewEncoder(p *Parser) *Encoder { return &Encoder{parser: p} }

// Keep encodes r, the record that the parser returned last, as head followed by
// rest. Call it for each record that stays in the stream, the Opaque one
// included. head is usually empty and is valid until the next call; rest aliases
// r.Raw.
func (e *Encoder) Keep(r Record) (head, rest []byte) {
	p := e.parser
	behind := e.lastBlock != p.lastBlock
	switch {
	case r.Kind == Page || r.Kind == Zero || r.Kind == Delta:
		e.lastBlock = p.lastBlock
		if word := binary.BigEndian.Uint64(r.Raw); behind && word&ramContinue != 0 {
			e.scratch = appendNamed(e.scratch[:0], word&^ramContinue, p.Blocks()[r.Block].Name)
			return e.scratch, r.Raw[8:]
		}
	case behind && (r.Kind == Pause || r.Kind == Opaque):
		// What follows may turn out to be unparsable, and then nobody could mend
		// it. An empty delta names the block and changes nothing.
		e.lastBlock = p.lastBlock
		e.scratch = AppendDelta(e.scratch[:0], p.Blocks()[p.lastBlock-1].Name, 0, nil)
		return e.scratch, r.Raw
	case r.Kind == End:
		e.lastBlock = p.lastBlock
	}
	return nil, r.Raw
}

func appendNamed(dst []byte, word uint64, block string) []byte {
	dst = binary.BigEndian.AppendUint64(dst, word)
	return append(append(dst, byte(len(block))), block...)
}

// AppendPage appends a RAM record that sets one page of a block.
func AppendPage(dst []byte, block string, offset uint64, page []byte) []byte {
	return append(appendNamed(dst, offset|ramPage, block), page...)
}

// AppendZero appends a RAM record that clears one page of a block.
func AppendZero(dst []byte, block string, offset uint64) []byte {
	return append(appendNamed(dst, offset|ramZero, block), 0)
}

// AppendDelta appends a RAM record that applies an XBZRLE delta to one page.
func AppendDelta(dst []byte, block string, offset uint64, delta []byte) []byte {
	dst = append(appendNamed(dst, offset|ramXBZRLE, block), xbzrleEncoding)
	return append(binary.BigEndian.AppendUint16(dst, uint16(len(delta))), delta...)
}

// AppendOpenReturnPath appends the command that makes the destination report its
// result. It belongs after the [Preamble] records.
func AppendOpenReturnPath(dst []byte) []byte {
	return append(dst, sectionCommand, 0, cmdOpenReturnPath, 0, 0)
}
