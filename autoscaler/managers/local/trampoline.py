"""Joins a cgroup and execs a command. It replaces `/bin/sh` for launches that a shell would alter.

It can also give the command a /dev/shm and System V IPC of its own, which the kernel frees with its last process.

A manager runs `python -I -S trampoline.py JOIN_FILE PROGRAM ARGV...`, so this file can import only the standard
library. The command's environment arrives as numbered variables, so that it cannot affect this interpreter's start-up.
JOIN_FILE is empty if there is no cgroup to join.

Keep this file's path, that command line and the constants below: after an upgrade in place, an older manager that is
still running starts this version.
"""

import os
import signal
import stat
import sys

NAME = "autoscaler-launch"
PREFIX = "AUTOSCALER_VARIABLE_"
CANNOT_RUN = 126
UNSHARE_MEMORY = "AUTOSCALER_UNSHARE_MEMORY"

_SHM = "/dev/shm"
_CLONE_NEWNS, _CLONE_NEWIPC, _CLONE_NEWUSER = 0x20000, 0x8000000, 0x10000000
_MS_NOSUID_NODEV, _MS_BIND, _MS_REC, _MS_SLAVE = 0x6, 0x1000, 0x4000, 0x80000


def _unshare_memory() -> None:
    """Mounts a new /dev/shm, in which what the shared one already holds stays visible."""
    import ctypes

    libc = ctypes.CDLL(None, use_errno=True)

    def mount(source: str, target: str, flags: int, options: str = "") -> bool:
        names = os.fsencode(source), os.fsencode(target)
        return bool(libc.mount(*names, b"tmpfs", ctypes.c_ulong(flags), options.encode()) == 0)

    def check(succeeded: bool) -> None:
        if not succeeded:
            raise OSError(ctypes.get_errno(), f"no private {_SHM} ({os.strerror(ctypes.get_errno())})")

    if libc.unshare(_CLONE_NEWNS | _CLONE_NEWIPC):
        user, group = os.geteuid(), os.getegid()
        with open("/proc/self/status", "rb") as status:
            has_capabilities = b"CapEff:\t0000000000000000" not in status.read()
        # A user namespace keeps one user and one group. It would take privileges and further groups from the worker.
        check(user != 0 and not has_capabilities and set(os.getgroups()) <= {group})
        check(libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNS | _CLONE_NEWIPC) == 0)
        for name, text in ("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1"):
            with open(f"/proc/self/{name}", "w") as setting:
                setting.write(text)
    shared = os.open(_SHM, os.O_RDONLY)
    size = os.fstatvfs(shared)
    check(mount("", _SHM, _MS_REC | _MS_SLAVE))  # Or the new mount would spread to every other process.
    check(mount("tmpfs", _SHM, _MS_NOSUID_NODEV, f"mode=1777,size={size.f_blocks * size.f_frsize}"))
    for name in os.listdir(shared):
        source, target = f"/proc/self/fd/{shared}/{name}", f"{_SHM}/{name}"
        try:
            mode = os.lstat(source).st_mode
            if stat.S_ISLNK(mode):
                os.symlink(os.readlink(source), target)
                continue
        except OSError:  # Its owner has just removed it.
            continue
        (os.mkdir if stat.S_ISDIR(mode) else os.mknod)(target)
        if not mount(source, target, _MS_BIND | _MS_REC):
            (os.rmdir if stat.S_ISDIR(mode) else os.unlink)(target)


if __name__ == "__main__":
    join_file, program, *command = sys.argv[1:]
    entries = (value.partition("=") for name, value in os.environ.items() if name.startswith(PREFIX))
    environment = {name: value for name, _, value in entries}
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        if join_file:
            with open(join_file, "w") as file:
                file.write("0")
        if UNSHARE_MEMORY in os.environ:
            _unshare_memory()
        os.execve(program, command, environment)
    except OSError as error:
        print(f"{NAME}: {error.strerror}", file=sys.stderr)
        sys.exit(CANNOT_RUN)
