package daemon

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/intake"
)

// owner is a user and a group. -1 leaves one as it is.
type owner struct{ uid, gid int }

// lookUpOwner takes fallback for an empty text.
func lookUpOwner(text, fallback string) (owner, error) {
	o := owner{-1, -1}
	if text == "" && os.Geteuid() != 0 {
		return o, nil // only root can give a file away
	} else if text == "" {
		text = fallback
	}
	name, group, hasGroup := strings.Cut(text, ":")
	if u, err := user.Lookup(name); err == nil {
		name = u.Uid
	}
	if g, err := user.LookupGroup(group); err == nil {
		group = g.Gid
	}
	var err error
	if o.uid, err = strconv.Atoi(name); err == nil && hasGroup {
		o.gid, err = strconv.Atoi(group)
	}
	if err != nil {
		return o, config.Errorf("socket-owner: this host has no user or group %q", text)
	}
	return o, nil
}

// socketDir is an open folder. All that is done in it goes through its descriptor
// and follows no link, since QEMU's user may have planted one.
type socketDir struct{ *os.File }

const dirFlags = unix.O_RDONLY | unix.O_DIRECTORY | unix.O_NOFOLLOW | unix.O_CLOEXEC

func openSocketDir(path string) (*socketDir, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return nil, fmt.Errorf("socket-dir: %w", err)
	}
	dir, made, err := makeDir(unix.AT_FDCWD, path, path)
	if err != nil {
		return nil, err
	}
	if made {
		_ = dir.Chmod(0o755) // whatever the umask
	}
	if unix.Flock(dir.fd(), unix.LOCK_EX|unix.LOCK_NB) != nil {
		dir.close()
		return nil, fmt.Errorf("another daemon uses %s; stop it, or set socket-dir", path)
	}
	return dir, nil
}

func makeDir(parent int, name, path string) (dir *socketDir, made bool, err error) {
	if err = unix.Mkdirat(parent, name, 0o755); err != nil && !errors.Is(err, unix.EEXIST) {
		return nil, false, fmt.Errorf("make %s: %w; run the daemon as root, or set socket-dir", path, err)
	}
	made = err == nil
	fd, err := unix.Openat(parent, name, dirFlags, 0)
	if errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP) {
		return nil, false, fmt.Errorf("%s is a link or a file, not a folder; remove it", path)
	} else if err != nil {
		return nil, false, fmt.Errorf("open %s: %w", path, err)
	}
	return &socketDir{os.NewFile(uintptr(fd), path)}, made, nil
}

func (d *socketDir) fd() int { return int(d.Fd()) }
func (d *socketDir) close()  { _ = d.Close() }

// sub opens a folder inside, which it makes if need be, and sets its owner.
func (d *socketDir) sub(name string, o owner) (*socketDir, error) {
	dir, _, err := makeDir(d.fd(), name, filepath.Join(d.Name(), name))
	if err != nil {
		return nil, err
	}
	if err := errors.Join(dir.Chown(o.uid, o.gid), dir.Chmod(0o755)); err != nil {
		dir.close()
		return nil, err
	}
	return dir, nil
}

// listen replaces a stale socket or a link of that name.
func (d *socketDir) listen(name string, o owner, mode fs.FileMode) (net.Listener, error) {
	path := filepath.Join(d.Name(), name)
	var stat unix.Stat_t
	if unix.Fstatat(d.fd(), name, &stat, unix.AT_SYMLINK_NOFOLLOW) == nil {
		if kind := stat.Mode & unix.S_IFMT; kind != unix.S_IFSOCK && kind != unix.S_IFLNK {
			return nil, fmt.Errorf("%s is not a socket; remove it", path)
		}
		d.remove(name)
	}
	listener, err := intake.ListenUnix(fmt.Sprintf("/proc/self/fd/%d/%s", d.fd(), name))
	if err != nil {
		return nil, fmt.Errorf("listen on %s: %w", path, err)
	}
	listener.SetUnlinkOnClose(false) // by then the descriptor may be another folder's
	if err := d.give(name, o, mode); err != nil {
		_ = listener.Close()
		return nil, err
	}
	return listener, nil
}

// give sets the owner and the mode of a socket.
func (d *socketDir) give(name string, o owner, mode fs.FileMode) error {
	fd, err := unix.Openat(d.fd(), name, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err == nil {
		defer unix.Close(fd)
		var stat unix.Stat_t
		if err = unix.Fstat(fd, &stat); err == nil && stat.Mode&unix.S_IFMT != unix.S_IFSOCK {
			err = unix.ENOTSOCK
		}
	}
	if held := fmt.Sprintf("/proc/self/fd/%d", fd); err == nil {
		err = errors.Join(os.Chown(held, o.uid, o.gid), os.Chmod(held, mode))
	}
	if err != nil {
		return fmt.Errorf("set the owner and mode of %s: %w", filepath.Join(d.Name(), name), err)
	}
	return nil
}

func (d *socketDir) remove(name string) { _ = unix.Unlinkat(d.fd(), name, 0) }
