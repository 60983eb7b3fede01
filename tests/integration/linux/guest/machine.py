"""Boots an emulated Linux with cgroup v2 and systemd. It sees this machine's files, and has no network device."""

from __future__ import annotations

import compileall
import json
import shlex
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[3]
UNPACKED = ROOT / ".tools/guest"
PATH = f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin"
# The timeout, in seconds, for any one step. Emulation is dozens of times slower than the machine.
PATIENCE = 400

_MODULES = ("virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay")
_SERVICES = "systemd-journald.service dbus.service systemd-logind.service systemd-user-sessions.service"
_AGENT_UNIT = f"""\
[Unit]
Wants={_SERVICES}
After={_SERVICES}
FailureAction=poweroff-immediate
[Service]
StandardError=file:/dev/console
ExecStart={sys.executable} -S {HERE / "agent.py"}
Environment=PATH={PATH} LANG=C.UTF-8 SYSTEMD_PAGER=
"""
_KERNEL_OPTIONS = "console=ttyS0 quiet panic=-1 mitigations=off norandmaps init_on_alloc=0 no_timer_check"


class Guest:
    def __init__(self, connection: socket.socket, console: Path) -> None:
        connection.settimeout(PATIENCE)
        self._connection = connection
        self._answers = connection.makefile("rb")
        self._console = console

    def attempt(self, script: str) -> tuple[int, str]:
        """Runs a shell script as root, and returns its exit code and output."""
        try:
            self._connection.sendall(json.dumps(script).encode() + b"\n")
            code, output = json.loads(self._answers.readline())
        except (OSError, ValueError) as error:
            raise AssertionError(f"the guest does not answer:\n{self._console.read_text()[-3000:]}") from error
        return code, output.strip()

    def run(self, script: str) -> str:
        code, output = self.attempt(script)
        assert code == 0, f"{script}\nexited with {code}:\n{output}"
        return output

    def wait_for(self, script: str) -> str:
        """Repeats a script until it succeeds, and returns its output."""
        deadline = time.monotonic() + PATIENCE
        while True:
            began = time.monotonic()
            code, output = self.attempt(script)
            if code == 0:
                return output
            assert began < deadline, f"{script}\nnever succeeded:\n{output}"
            time.sleep(min(10 * (time.monotonic() - began), 5))  # Polling competes with the test for the one core.

    def write(self, path: str, text: str) -> None:
        self.run(f"mkdir -p {Path(path).parent}; printf %s {shlex.quote(text)} >{path}")


@contextmanager
def booted(folder: Path) -> Iterator[Guest]:
    assert (UNPACKED / ".fetched").exists(), "run `make need-linux` first"
    compileall.compile_dir(ROOT / "autoscaler", quiet=1)  # Compiling in the guest would take minutes.
    (kernel,) = UNPACKED.glob("boot/vmlinuz-*")
    console = folder / "console.log"
    ours, theirs = socket.socketpair()
    options = {
        "-accel": "tcg",
        "-smp": 1,
        "-m": 2048,
        "-nic": "none",
        "-display": "none",
        "-serial": f"file:{console}",
        "-kernel": kernel,
        "-initrd": _initramfs(folder),
        "-append": _KERNEL_OPTIONS,
        "-virtfs": "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap",
        "-chardev": f"socket,id=agent,fd={theirs.fileno()}",
    }
    command = ["setpriv", "--pdeathsig=KILL", "qemu-system-x86_64", "-nodefaults", "-no-reboot"]
    command += [str(word) for pair in options.items() for word in pair]
    command += ["-device", "virtio-serial", "-device", "virtserialport,chardev=agent,nr=1"]
    with ExitStack() as stack:
        stack.enter_context(ours)
        with theirs:
            qemu = stack.enter_context(subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]))
        stack.callback(qemu.kill)
        guest = Guest(ours, console)
        assert guest.run("stat --file-system --format=%T /sys/fs/cgroup") == "cgroup2fs"
        yield guest


def _initramfs(folder: Path) -> Path:
    tree = folder / "initramfs"
    (tree / "modules").mkdir(parents=True)
    (tree / "bin").mkdir()
    (busybox,) = [*UNPACKED.glob("bin/busybox"), *UNPACKED.glob("usr/bin/busybox")]
    shutil.copy(busybox, tree / "bin")
    shutil.copy(HERE / "init.sh", tree / "init")
    (tree / "init").chmod(0o755)
    (tree / "agent.service").write_text(_AGENT_UNIT)
    for position, module in enumerate(_modules_in_load_order()):
        shutil.copy(module, tree / "modules" / f"{position:02}-{module.name}")
    names = "\n".join(str(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
    archive = [busybox, "cpio", "-o", "-H", "newc", "-F", folder / "initramfs.cpio"]
    subprocess.run(archive, input=names, text=True, cwd=tree, check=True, capture_output=True)
    return folder / "initramfs.cpio"


def _modules_in_load_order() -> list[Path]:
    (modules,) = [*UNPACKED.glob("lib/modules/*"), *UNPACKED.glob("usr/lib/modules/*")]
    lines = (line.partition(":") for line in (modules / "modules.dep").read_text().splitlines())
    needs = {module: others.split() for module, _, others in lines}

    def after_its_needs(module: str) -> Iterator[str]:
        for other in needs[module]:
            yield from after_its_needs(other)
        yield module

    wanted = (module for module in needs if Path(module).name.partition(".")[0] in _MODULES)
    return [modules / each for each in dict.fromkeys(each for module in wanted for each in after_its_needs(module))]
