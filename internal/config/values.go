package config

import (
	"cmp"
	"fmt"
	"io/fs"
	"log/slog"
	"math"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/agnivade/levenshtein"

	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/internal/placement"
)

// Nearest returns the choice that is most like word.
func Nearest(word string, choices []string) string {
	return slices.MinFunc(choices, func(a, b string) int { return distance(word, a) - distance(word, b) })
}

func distance(a, b string) int {
	return levenshtein.ComputeDistance(strings.ToLower(a), strings.ToLower(b))
}

func verbatim(text string) (string, error) { return text, nil }

func oneOf(choices ...string) func(string) (string, error) {
	return func(text string) (string, error) {
		if word := strings.ToLower(text); slices.Contains(choices, word) {
			return word, nil
		}
		return "", fmt.Errorf("%q is not one of %s; did you mean %q?", text, strings.Join(choices, ", "), Nearest(text, choices))
	}
}

func parseBool(text string) (bool, error) {
	word, err := oneOf("true", "false", "yes", "no", "on", "off", "1", "0")(text)
	return slices.Contains([]string{"true", "yes", "on", "1"}, word), err
}

func parseLevel(text string) (level slog.Level, err error) {
	if text, err = oneOf("debug", "info", "warn", "warning", "error")(text); err == nil {
		err = level.UnmarshalText([]byte(strings.TrimSuffix(text, "ing")))
	}
	return level, err
}

func between[T int | uint8 | uint16](low, high T) func(string) (T, error) {
	return func(text string) (T, error) {
		digits, base := strings.ToLower(text), 10
		if hex, ok := strings.CutPrefix(digits, "0x"); ok {
			digits, base = hex, 16
		}
		n, err := strconv.ParseInt(digits, base, 32)
		if err != nil || n < int64(low) || n > int64(high) {
			return 0, fmt.Errorf("%q is not a number from %d to %d", text, low, high)
		}
		return T(n), nil
	}
}

var sizePattern = regexp.MustCompile(`^(\d+(?:\.\d+)?)\s*(?:([kmgt])i?)?(?:b|bytes?)?$`)

// parseSize reads every unit as a power of 1024, as QEMU does.
func parseSize(text string) (uint64, error) {
	if match := sizePattern.FindStringSubmatch(strings.ToLower(text)); match != nil {
		size, _ := strconv.ParseFloat(match[1], 64)
		if size = math.Ldexp(size, 10*strings.Index(" kmgt", match[2])); size < 1<<62 {
			return uint64(size), nil
		}
	}
	return 0, fmt.Errorf("%q is not a size such as 512M, 4G or 1.5GiB", text)
}

func parseLimit(text string) (*uint64, error) {
	if strings.EqualFold(text, "unlimited") {
		return nil, nil
	}
	size, err := parseSize(text)
	return &size, err
}

// parseCompress also takes the words for a toggle, which is how YAML writes off.
func parseCompress(text string) (string, error) {
	on, err := parseBool(text)
	switch {
	case err != nil:
		return oneOf(lane.Auto, lane.Off, lane.Fast, lane.Strong)(text)
	case on:
		return lane.Auto, nil
	}
	return lane.Off, nil
}

var ratePattern = regexp.MustCompile(`^(\d+(?:\.\d+)?)\s*(?i:([kmgt])(i)?)?((?i:bits?|bytes?|b))?((?i:ps|/s|/sec))?$`)

// parseRate returns bytes a second. Bits count in powers of 1000, as links do, and bytes as sizes do.
func parseRate(text string) (uint64, error) {
	const least = 64 << 10
	if strings.EqualFold(text, "none") || strings.EqualFold(text, "unlimited") {
		return 0, nil
	}
	match := ratePattern.FindStringSubmatch(text)
	if match == nil {
		return 0, fmt.Errorf("%q is not a rate such as 50MiB (a second) or 400Mbit", text)
	}
	number, prefix, binary, unit, perSecond := match[1], match[2], match[3] != "", match[4], match[5] != ""
	if unit == "b" && !binary && !perSecond {
		return 0, fmt.Errorf("%q may be bits or bytes; write %[2]sbit or %[2]siB", text, number+strings.ToUpper(cmp.Or(prefix, "M")))
	}
	rate, _ := strconv.ParseFloat(number, 64)
	inBits, base := strings.HasPrefix(strings.ToLower(unit), "bit") || unit == "b" && !binary, 1024.0
	if inBits {
		rate /= 8
	}
	if inBits && !binary {
		base = 1000
	}
	switch rate *= math.Pow(base, float64(strings.Index(" kmgt", strings.ToLower(prefix)))); {
	case rate > 0 && rate < least && prefix == "":
		return 0, fmt.Errorf("%q is under 64KiB a second; did you mean %[2]sMiB or %[2]sMbit?", text, number)
	case rate > 0 && rate < least:
		return 0, fmt.Errorf("%q is under 64KiB a second, at which no guest would arrive", text)
	}
	return uint64(min(rate, 1<<62)), nil
}

// parseBandwidth reads a bare number as virsh does. libvirt takes whole MiB a second.
func parseBandwidth(text string) (uint64, error) {
	if _, err := strconv.ParseFloat(text, 64); err == nil {
		text += "MiB"
	}
	rate, err := parseRate(text)
	if err == nil && rate > 0 && rate < 1<<20 {
		err = fmt.Errorf("%q is under 1MiB a second, which is libvirt's least", text)
	}
	return rate, err
}

func parseChunkSize(text string) (uint64, error) {
	size, err := parseSize(text)
	if err == nil && (size == 0 || size%placement.MinChunk != 0) {
		err = fmt.Errorf("%q is not a multiple of 64 KiB; try %dK", text, max(1, size/placement.MinChunk)*placement.MinChunk>>10)
	}
	return size, err
}

func parseWindow(text string) (uint64, error) {
	const least, most = 4 << 20, 16 << 30
	size, err := parseSize(text)
	if err == nil && (size < least || size > most) {
		err = fmt.Errorf("%q is not between 4MiB and 16GiB", text)
	}
	return size, err
}

var timeUnits = strings.NewReplacer(" ", "", "milliseconds", "ms", "millisecond", "ms", "msec", "ms", "seconds", "s", "second", "s",
	"secs", "s", "sec", "s", "minutes", "m", "minute", "m", "mins", "m", "min", "m", "hours", "h", "hour", "h")

// parseDuration reads a bare number as seconds.
func parseDuration(text string) (time.Duration, error) {
	short := timeUnits.Replace(strings.ToLower(text))
	if _, err := strconv.ParseFloat(short, 64); err == nil {
		short += "s"
	}
	d, err := time.ParseDuration(short)
	if err != nil || d < 0 {
		return 0, fmt.Errorf("%q is not a duration such as 30s, 2m or 500ms", text)
	}
	return d, nil
}

// parseDowntime reads a bare number as virsh does.
func parseDowntime(text string) (time.Duration, error) {
	if _, err := strconv.ParseFloat(text, 64); err == nil {
		text += "ms"
	}
	d, err := parseDuration(text)
	if err == nil && (d < time.Millisecond || d > 2000*time.Second) {
		err = fmt.Errorf("%q is not between 1ms and 2000s, which is what QEMU takes", text)
	}
	return d, err
}

// parseMaxDowntime takes the words for off, so that a flag can overrule the file.
func parseMaxDowntime(text string) (time.Duration, error) {
	if on, err := parseBool(text); err == nil && !on || strings.EqualFold(text, "none") {
		return 0, nil
	}
	return parseDowntime(text)
}

func parseMode(text string) (fs.FileMode, error) {
	mode, err := strconv.ParseUint(strings.TrimPrefix(strings.ToLower(text), "0o"), 8, 9)
	if err != nil {
		return 0, fmt.Errorf("%q is not an octal mode such as 0660", text)
	}
	return fs.FileMode(mode), nil
}

// parseSocket refuses a path that the kernel would, which says only "invalid argument".
func parseSocket(text string) (string, error) {
	if len(text) > proc.MaxSocketPath {
		return "", fmt.Errorf("%q has %d bytes, and a socket's path can have %d; give a shorter one, as by a link to its folder",
			text, len(text), proc.MaxSocketPath)
	}
	return text, nil
}

func parseQMP(text string) (string, error) { return parseSocket(strings.TrimPrefix(text, "unix:")) }

func parseAbsolute(text string) (string, error) {
	if !path.IsAbs(text) {
		return "", fmt.Errorf("%q is not an absolute path", text)
	}
	return path.Clean(text), nil
}

func parsePattern(text string) (string, error) {
	if _, err := path.Match(text, ""); err != nil {
		return "", fmt.Errorf("%q is not a name or a pattern such as *.example.org", text)
	}
	return strings.ToLower(text), nil
}
