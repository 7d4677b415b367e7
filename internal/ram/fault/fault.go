// Package fault turns a SIGBUS in mapped memory into an error, so that one
// guest's broken backing file does not end the process.
package fault

import (
	"errors"
	"runtime/debug"
)

// ErrBackingFile is the cause of any fault in guest memory.
var ErrBackingFile = errors.New("guest memory cannot be written: its file system is full, or its backing file has shrunk")

// Guard runs access, and returns [ErrBackingFile] if it faults.
func Guard(access func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		cause := recover()
		if _, isFault := cause.(interface{ Addr() uintptr }); isFault {
			err = ErrBackingFile
		} else if cause != nil {
			panic(cause)
		}
	}()
	return access()
}
