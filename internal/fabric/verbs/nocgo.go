//go:build !cgo

package verbs

import (
	"errors"
	"fmt"
)

// Built says whether this build has RDMA.
const Built = false

var errNotBuilt = errors.New("this build has no RDMA, because it was made with CGO_ENABLED=0")

// Names implements [Library].
func (System) Names() ([]string, error) { return nil, errNotBuilt }

// NewEndpoint implements [Library].
func (System) NewEndpoint() (Endpoint, error) { return nil, errNotBuilt }

// Devices implements [Library].
func (System) Devices() ([]Device, error) { return nil, errNotBuilt }

func statusName(status uint32) string { return fmt.Sprint("status ", status) }
