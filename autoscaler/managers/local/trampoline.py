"""Joins a cgroup and becomes a command, for launches that a shell would alter. Run as a script.

The command's variables arrive under numbered names, out of reach of this interpreter's own start-up.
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
