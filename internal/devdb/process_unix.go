//go:build unix

package devdb

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"strconv"
	"strings"
	"syscall"
)

// An account is who a program runs as. The zero value is the current user.
type account struct {
	name       string
	credential *syscall.Credential
}

// unprivilegedAccount is the current user, or nobody in place of root.
func unprivilegedAccount() (account, error) {
	if os.Geteuid() != 0 {
		return account{}, nil
	}
	nobody, err := user.Lookup("nobody")
	if err != nil {
		return account{}, fmt.Errorf("PostgreSQL refuses to run as root, and needs another user: %w", err)
	}
	uid, uidErr := strconv.ParseInt(nobody.Uid, 10, 64)
	gid, gidErr := strconv.ParseInt(nobody.Gid, 10, 64)
	//nolint:gosec // macOS writes nobody's IDs as -2, and means them to wrap.
	credential := &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}
	return account{name: nobody.Username, credential: credential}, errors.Join(uidErr, gidErr)
}

func (a account) own(path string) error {
	if a.credential == nil {
		return nil
	}
	return os.Chown(path, int(a.credential.Uid), int(a.credential.Gid))
}

// detached gives a program its own process group, so that Ctrl-C reaches only
// this one, which can then finish its work before it stops the server.
func (a account) detached() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true, Credential: a.credential}
}

func resumeFamily(pid int) error { return signalFamily(pid, syscall.SIGCONT) }
func killFamily(pid int) error   { return signalFamily(pid, syscall.SIGKILL) }

func suspendFamily(pid int) error {
	// A suspended parent starts no child that the list would miss.
	if err := syscall.Kill(pid, syscall.SIGSTOP); err != nil {
		return err
	}
	return signalFamily(pid, syscall.SIGSTOP)
}

// signalFamily signals a process's children and then the process. They are
// listed one by one because each of PostgreSQL's leads its own process group.
func signalFamily(pid int, signal syscall.Signal) error {
	children, err := childrenOf(pid)
	if err != nil {
		return fmt.Errorf("list the children of process %d: %w", pid, err)
	}
	for _, child := range children {
		if err := syscall.Kill(child, signal); err != nil && !errors.Is(err, syscall.ESRCH) {
			return err
		}
	}
	return syscall.Kill(pid, signal)
}

// childrenOf runs pgrep, because a library for this would add eight modules to the go.sum of pglimit's users.
func childrenOf(pid int) ([]int, error) {
	const noneMatched = 1
	out, err := exec.Command("pgrep", "-P", strconv.Itoa(pid)).Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.ExitCode() == noneMatched {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	var children []int
	for field := range strings.FieldsSeq(string(out)) {
		child, err := strconv.Atoi(field)
		if err != nil {
			return nil, err
		}
		children = append(children, child)
	}
	return children, nil
}
