// Package advice ties an error to what the operator can do about it. The code that knows the
// cause gives the remedy, and whoever prints the error adds none of its own.
package advice

import (
	"errors"
	"fmt"
	"strings"
)

type advised struct {
	cause  error
	remedy string
}

func (a advised) Error() string { return a.cause.Error() + "; " + a.remedy }
func (a advised) Unwrap() error { return a.cause }

// With returns an error that reads "cause; remedy".
func With(cause error, remedy string, args ...any) error {
	return advised{cause, fmt.Sprintf(remedy, args...)}
}

// Split takes the remedy out of an error's text. The remedy is "" if there is none.
func Split(err error) (cause, remedy string) {
	var a advised
	if !errors.As(err, &a) {
		return err.Error(), ""
	}
	return strings.Replace(err.Error(), "; "+a.remedy, "", 1), a.remedy
}
