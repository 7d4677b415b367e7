package tcp

import (
	"net"
	"sync"
)

const gatherSize = 128 << 10

// Gatherer goes beneath TLS, and joins the records of a post into few system calls.
type Gatherer struct {
	net.Conn

	mu      sync.Mutex // TLS writes from its reading side too
	holding bool
	held    []byte
}

// Write implements net.Conn.
func (g *Gatherer) Write(p []byte) (int, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.held = append(g.held, p...)
	if g.holding && len(g.held) < gatherSize {
		return len(p), nil
	}
	return len(p), g.flush()
}

func (g *Gatherer) hold() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.holding = true
}

func (g *Gatherer) release() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.holding = false
	return g.flush()
}

func (g *Gatherer) flush() error {
	_, err := g.Conn.Write(g.held)
	g.held = g.held[:0]
	return err
}
