"""Joins a cgroup and execs a command. It replaces `/bin/sh` for launches that a shell would alter.

A manager runs `python -I -S trampoline.py JOIN_FILE PROGRAM ARGV...`, so this file can import only the standard
library. The command's environment arrives as numbered variables, so that it cannot affect this interpreter's start-up.

Keep this file's path, that command line and the constants below: after an upgrade in place, an older manager that is
still running starts this version.
"""

import os
import signal
import sys

NAME = "autoscaler-launch"
PREFIX = "AUTOSCALER_VARIABLE_"
CANNOT_RUN = 126

if __name__ == "__main__":
    join_file, program, *command = sys.argv[1:]
    entries = (value.partition("=") for name, value in os.environ.items() if name.startswith(PREFIX))
    environment = {name: value for name, _, value in entries}
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        with open(join_file, "w") as file:
            file.write("0")
        os.execve(program, command, environment)
    except OSError as error:
        print(f"{NAME}: {error.strerror}", file=sys.stderr)
        sys.exit(CANNOT_RUN)
