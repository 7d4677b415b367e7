package simulation

import (
	"bytes"
	"context"
	_ "embed"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/tests/qemusim"
)

//go:embed testdata/version1.txt
var version1 string

// transcribed is the migration of that transcript.
var transcribed = scenario{
	Guest:   qemusim.Config{Blocks: []qemusim.Block{{Name: "ram", Pages: 3, Shared: true}, {Name: "rom", Pages: 1}}},
	Backing: stale, Transport: session.TCP, Verify: true, Latency: time.Microsecond, Buffer: 1 << 20,
	Stripes: 4, // which a peer of version 1 must never see
}

func transcribedMemory() [][]byte {
	return [][]byte{data("dd aa*4095 00*4096 bb*4096"), data("cc*4096")}
}

func data(text string) (b []byte) {
	for word := range strings.FieldsSeq(text) {
		if quoted, ok := strings.CutPrefix(word, "'"); ok {
			b = append(b, strings.TrimSuffix(quoted, "'")...)
			continue
		}
		word, times, _ := strings.Cut(word, "*")
		count, _ := strconv.Atoi(times)
		piece, _ := hex.DecodeString(word)
		b = append(b, bytes.Repeat(piece, max(count, 1))...)
	}
	return b
}

// The sides of a transcript.
const asSource, asDest = ">", "<"

// actor plays one side of a transcript, and holds the other side to it.
type actor struct {
	*world
	side string
	// later makes it a later release: it adds fields, features, messages and flags.
	later bool

	conn            net.Conn // the first one
	control, lane   *peerLane
	region          region
	session, secret []byte
}

// cast puts an actor in the place of one proxy.
func cast(w *world, side string, act func(*actor) error) {
	a := &actor{world: w, side: side, region: region{memory: data("ee*12288")}}
	play := func() error {
		defer a.leave()
		return act(a)
	}
	if w.stream.Memory = transcribedMemory(); side == asSource {
		w.asSource, w.play = play, func(context.Context, func() (qemusim.Conn, error)) ([]byte, error) { return nil, nil }
		return
	}
	w.asDest, w.play = play, func(_ context.Context, dial func() (qemusim.Conn, error)) ([]byte, error) {
		conn, err := dial()
		if err != nil {
			return nil, err
		}
		defer conn.Close()
		for line := range strings.Lines(version1) {
			if text, ok := strings.CutPrefix(line, "qemu "); ok {
				_, _ = conn.Write(data(text)) // the read tells of a failure
			}
		}
		reply := make([]byte, 8)
		return reply, decode(conn, reply)
	}
}

func (a *actor) leave() {
	for _, l := range []*peerLane{a.control, a.lane} {
		if l != nil {
			l.close()
		}
	}
	if a.conn != nil {
		_ = a.conn.Close()
	}
}

// perform plays the lines of a transcript.
func (a *actor) perform(transcript string) error {
	for line := range strings.Lines(transcript) {
		words := strings.SplitN(strings.TrimSpace(line)+" ", " ", 3)
		if words[0] != asSource && words[0] != asDest {
			continue
		}
		if err := a.step(words[0] == a.side, words[1], strings.TrimSpace(words[2])); err != nil {
			return fmt.Errorf("%.100s: %w", strings.TrimSpace(line), err)
		}
	}
	return nil
}

// upTo returns the transcript before the first line that has text.
func upTo(text string) string {
	return version1[:strings.LastIndex(version1[:strings.Index(version1, text)], "\n")]
}

func (a *actor) step(mine bool, verb, text string) error {
	switch verb {
	case "greeting":
		return a.greet(mine, parseJSON(text))
	case "control":
		return a.exchange(mine, parseJSON(text))
	case "join":
		lane, _ := strconv.Atoi(text)
		return a.join(mine, uint16(lane))
	case "ack":
		a.lane.drain()
		a.control.drain()
		return nil
	case "bytes", "eof":
		return a.pass(mine, data(text))
	}
	words := strings.SplitN(text, " ", 3)
	block, _ := strconv.Atoi(words[0])
	offset, _ := strconv.ParseUint(words[1], 10, 64)
	if !mine {
		return nil // how pages travel is the source's choice; the seal checks what they come to
	}
	kind := map[string]uint8{"written": opWritten, "staged": opStaged, "zero": opZero, "delta": opDelta}[verb]
	return a.lane.send(operation{Kind: kind, Block: uint16(block), Offset: offset}, data(words[2]))
}

func parseJSON(text string) (value object) {
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		panic(err)
	}
	return value
}

func (a *actor) connect() (net.Conn, error) {
	if a.side == asSource {
		return a.link.dial(a.t.Context(), "")
	}
	return a.link.port.Accept()
}

func (a *actor) newLane(conn net.Conn) *peerLane {
	if a.later {
		return newPeerLane(conn, &a.region, 0x3f)
	}
	return newPeerLane(conn, &a.region, 0)
}

// greeting sends or expects a greeting, and returns the one that went over conn.
func (a *actor) greeting(conn net.Conn, mine bool, want object) (object, error) {
	if mine {
		return want, sendGreeting(conn, a.embellish(want))
	}
	got, err := readGreeting(conn)
	return got, errors.Join(err, match(got, want))
}

func (a *actor) greet(mine bool, greeting object) (err error) {
	if a.conn == nil {
		if a.conn, err = a.connect(); err != nil {
			return err
		}
	}
	greeting, err = a.greeting(a.conn, mine, greeting)
	if session, ok := greeting["session"].(string); ok && err == nil {
		a.session, _ = base64.StdEncoding.DecodeString(session)
		a.secret, _ = base64.StdEncoding.DecodeString(greeting["secret"].(string))
		a.control = a.newLane(a.conn)
	}
	return err
}

func (a *actor) join(mine bool, lane uint16) error {
	conn, err := a.connect()
	if err != nil {
		return err
	}
	hello, welcome := object{"min_version": 1.0, "max_version": 1.0}, object{"min_version": 1.0, "max_version": 1.0}
	hello["join"] = base64.StdEncoding.EncodeToString(joinToken(a.session, a.secret, lane, 1))
	if _, err = a.greeting(conn, mine, hello); err == nil {
		welcome, err = a.greeting(conn, !mine, welcome)
	}
	if welcome["refusal"] != nil {
		err = fmt.Errorf("refused: %v", welcome["refusal"])
	}
	if err != nil {
		_ = conn.Close()
		return err
	}
	a.lane = a.newLane(conn)
	return nil
}

func (a *actor) pass(mine bool, want []byte) error {
	switch {
	case mine && len(want) == 0:
		return a.lane.send(operation{Kind: opEOF}, nil)
	case mine:
		return a.lane.send(operation{Kind: opBytes}, want)
	}
	got := make([]byte, max(len(want), 1))
	n, err := io.ReadFull(a.lane.incoming, got)
	if !bytes.Equal(got[:n], want) {
		return fmt.Errorf("got %.60x, and then %w", got[:n], err)
	}
	return nil
}

func (a *actor) tell(envelope object) error {
	return a.control.send(operation{Kind: opBytes}, encodeJSON(envelope))
}

// hear returns the next envelope that is not a notice of progress.
func (a *actor) hear() (object, error) {
	for {
		if envelope, err := decodeJSON(a.control.incoming); err != nil || envelope["type"] != "progress" {
			return envelope, err
		}
	}
}

func (a *actor) exchange(mine bool, want object) (err error) {
	if mine {
		if a.noteKeys(want); a.later {
			err = a.tell(object{"type": "future", "body": object{"x": 1}})
		}
		return errors.Join(err, a.tell(a.embellish(want)))
	}
	got, err := a.hear()
	if a.noteKeys(got); got["type"] == "seal" && !bytes.Equal(a.region.memory, transcribedMemory()[0]) {
		return errors.New("the pages are not all placed")
	}
	return errors.Join(err, match(got, want))
}

// noteKeys takes the key of the first block, if the envelope is the table.
func (a *actor) noteKeys(envelope object) {
	var table struct {
		Body struct {
			Blocks []struct{ Keys []struct{ Key, Addr uint64 } }
		}
	}
	if text, _ := json.Marshal(envelope); json.Unmarshal(text, &table) == nil && len(table.Body.Blocks) > 0 {
		for _, key := range table.Body.Blocks[0].Keys {
			a.region.key, a.region.addr = uint32(key.Key), key.Addr
		}
	}
}

// embellish adds to a message what a later release might.
func (a *actor) embellish(message object) object {
	if !a.later {
		return message
	}
	if features, ok := message["features"].([]any); ok {
		message["features"], message["max_version"] = append(features, "teleport"), 7
	}
	for _, value := range message {
		items, _ := value.([]any)
		for _, item := range append(items, value) {
			if inner, ok := item.(object); ok {
				a.embellish(inner)
			}
		}
	}
	message["future"] = object{"x": []int{1}}
	return message
}

// These fields must be there, and may have any value.
var freeFields = []string{"max_version", "session", "secret", "key", "addr"}

func match(got, want object) error {
	if !covers(got, want) {
		return fmt.Errorf("got %v", got)
	}
	return nil
}

// covers says whether got has all that want has. A later release may add to it.
func covers(got, want any) bool {
	switch want := want.(type) {
	case object:
		fields, ok := got.(object)
		for name, value := range want {
			ok = ok && fields[name] != nil && (slices.Contains(freeFields, name) || covers(fields[name], value))
		}
		return ok
	case []any:
		items, _ := got.([]any)
		return len(items) >= len(want) && slices.EqualFunc(items[:len(want)], want, covers)
	}
	return got == want
}
