//go:build !cgo || !amd64

package gcm

import (
	"errors"
	"runtime"
)

func loadIPsecMB() (Library, error) {
	if runtime.GOARCH != "amd64" {
		return Library{}, errors.ErrUnsupported
	}
	return Library{}, errors.New("this build was made with CGO_ENABLED=0")
}
