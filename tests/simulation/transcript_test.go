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

//go:embed testdata/migration.txt
var transcript string

// transcribed is the migration of that transcript.
var transcribed = scenario{
	Guest:   qemusim.Config{Blocks: []qemusim.Block{{Name: "ram", Pages: 3, Shared: true}, {Name: "rom", Pages: 1}}},
	Backing: stale, Transport: session.TCP, Verify: true, Latency: time.Microsecond, Buffer: 1 << 20,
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

const firstPoolLane = 512

// The sides of a transcript.
const asSource, asDest = ">", "<"

// actor plays the source of a transcript, and holds the destination to it.
type actor struct {
	*world
	// chatty makes it add fields, notices and flags that the protocol does not have.
	chatty bool

	conn                net.Conn // the first one
	control, lane, pool *peerLane
	session, secret     []byte
}

// cast puts an actor in the place of the source proxy.
func cast(w *world, act func(*actor) error) {
	a := &actor{world: w}
	w.stream.Memory = transcribedMemory()
	w.play = func(context.Context, func() (qemusim.Conn, error)) ([]byte, error) { return nil, nil }
	w.asSource = func() error {
		defer a.leave()
		return act(a)
	}
}

func (a *actor) leave() {
	for _, l := range []*peerLane{a.control, a.lane, a.pool} {
		if l != nil {
			l.close()
		}
	}
	if a.conn != nil {
		_ = a.conn.Close()
	}
}

// perform plays the lines of a transcript.
func (a *actor) perform(lines string) error {
	for line := range strings.Lines(lines) {
		words := strings.SplitN(strings.TrimSpace(line)+" ", " ", 3)
		if words[0] != asSource && words[0] != asDest {
			continue
		}
		if err := a.step(words[0] == asSource, words[1], strings.TrimSpace(words[2])); err != nil {
			return fmt.Errorf("%.100s: %w", strings.TrimSpace(line), err)
		}
	}
	return nil
}

// upTo returns the transcript before the first line that has text.
func upTo(text string) string {
	return transcript[:strings.LastIndex(transcript[:strings.Index(transcript, text)], "\n")]
}

func (a *actor) step(mine bool, verb, text string) error {
	switch verb {
	case "greeting":
		return a.greet(mine, parseJSON(text))
	case "control":
		return a.exchange(mine, parseJSON(text))
	case "join":
		lane, _ := strconv.Atoi(text)
		return a.join(uint16(lane))
	case "ack":
		a.lane.drain()
		a.pool.drain()
		a.control.drain()
		return nil
	case "bytes", "eof":
		return a.pass(mine, data(text))
	}
	words := strings.SplitN(text, " ", 3)
	block, _ := strconv.Atoi(words[0])
	offset, _ := strconv.ParseUint(words[1], 10, 64)
	kind := map[string]uint8{"staged": opStaged, "zero": opZero, "delta": opDelta}[verb]
	return a.pool.send(operation{Kind: kind, Block: uint16(block), Offset: offset}, data(words[2]))
}

func parseJSON(text string) (value object) {
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		panic(err)
	}
	return value
}

func (a *actor) newLane(conn net.Conn) *peerLane {
	if a.chatty {
		return newPeerLane(conn, 0x3f)
	}
	return newPeerLane(conn, 0)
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
		if a.conn, err = a.link.dial(a.t.Context(), ""); err != nil {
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

func (a *actor) join(lane uint16) error {
	conn, err := a.link.dial(a.t.Context(), "")
	if err != nil {
		return err
	}
	hello, welcome := object{"min_version": 3.0, "max_version": 3.0}, object{"min_version": 3.0, "max_version": 3.0}
	hello["join"] = base64.StdEncoding.EncodeToString(joinToken(a.session, a.secret, lane, 1))
	if _, err = a.greeting(conn, true, hello); err == nil {
		welcome, err = a.greeting(conn, false, welcome)
	}
	if welcome["refusal"] != nil {
		err = fmt.Errorf("refused: %v", welcome["refusal"])
	}
	if err != nil {
		_ = conn.Close()
		return err
	}
	place := &a.lane
	if lane >= firstPoolLane {
		place = &a.pool
	}
	if *place != nil {
		(*place).close()
	}
	*place = a.newLane(conn)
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

func (a *actor) hear() (object, error) { return decodeJSON(a.control.incoming) }

func (a *actor) exchange(mine bool, want object) (err error) {
	if mine {
		if a.chatty {
			err = a.tell(object{"type": "future", "body": object{"x": 1}})
		}
		return errors.Join(err, a.tell(a.embellish(want)))
	}
	got, err := a.hear()
	return errors.Join(err, match(got, want))
}

// embellish adds to a message a field that the protocol does not have.
func (a *actor) embellish(message object) object {
	if !a.chatty {
		return message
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
var freeFields = []string{"session", "secret"}

func match(got, want object) error {
	if !covers(got, want) {
		return fmt.Errorf("got %v", got)
	}
	return nil
}

// covers says whether got has all that want has.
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
