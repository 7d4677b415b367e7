package state

import "fmt"

// The largest file is a history of 1088 reports, each with 1024 blocks of 4 fields and about 200 bytes.
// The size alone would not bound the work, since the 3 bytes of "{}," decode to a whole report.
const (
	maxSize       = 256 << 20
	maxContainers = 1_200_000 // This counts all arrays and objects.
	maxValues     = 6_000_000 // This counts the items of all of them.
	maxItems      = 8192      // This counts the items of one.
	maxDepth      = 32
)

func checkSize(size int64) error {
	if size > maxSize {
		return fmt.Errorf("it has %d bytes, and the limit is %d", size, maxSize)
	}
	return nil
}

// checkCounts refuses JSON that has too many parts. It allocates nothing, and leaves the syntax to the decoder.
func checkCounts(text []byte) error {
	var items [maxDepth + 2]int // These are the counts of the open containers.
	var depth, containers, values int
	inString := false
	for i := 0; i < len(text); i++ {
		switch c := text[i]; {
		case c == '"':
			inString = !inString
			continue
		case inString && c == '\\':
			i++
			continue
		case inString:
			continue
		case c == '[' || c == '{':
			containers++
			depth++
			items[depth] = 0
		case c == ']' || c == '}':
			depth = max(0, depth-1)
			continue
		case c != ',':
			continue
		}
		// Only a bracket that opens and a comma get here, and each begins an item.
		items[depth]++
		values++
		if depth > maxDepth || containers > maxContainers || values > maxValues || items[depth] > maxItems {
			return fmt.Errorf("its first %d bytes have more entries than a daemon keeps", i)
		}
	}
	return nil
}
