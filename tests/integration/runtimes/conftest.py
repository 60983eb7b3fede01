import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("programs")
# With this limit the allocation fails, so that the program dies in its runtime and not by the kernel's OOM kill.
LIMITED = ["sh", "-c", 'ulimit -c 0; ulimit -d $(($0 * 1024)); exec "$@"', "{memory_mb}"]
# Go maps its heap over address space that it has reserved, which escapes that limit. It needs over 1 GiB to start.
LIMITED_GO = ["sh", "-c", 'ulimit -v $(($0 * 8 * 1024)); exec "$@"', "{memory_mb}"]
BUILDS = {
    "jvm": ["javac", "-d", ".", PROGRAMS / "Allocate.java"],
    "c++": ["g++", "-pthread", "-o", "c++", PROGRAMS / "allocate.cc"],
    "library": ["g++", "-shared", "-fPIC", "-o", "library", PROGRAMS / "allocate.cc"],
    "rust": ["rustc", "-o", "rust", PROGRAMS / "allocate.rs"],
    "go": ["go", "build", "-o", "go", PROGRAMS / "allocate.go"],
}


def installed(program):
    if not (path := shutil.which(program)):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {program}: see `make test-runtimes`")
    return path


@pytest.fixture(scope="session")
def command_for(tmp_path_factory):
    """Returns the command of a runtime's program, whose limit follows the worker's size. It builds each one once."""
    folder = tmp_path_factory.mktemp("programs")
    # Go keeps its telemetry mode in the user's configuration folder.
    (folder / "configuration/go/telemetry").mkdir(parents=True)
    (folder / "configuration/go/telemetry/mode").write_text("off")
    environment = os.environ | {"GOTOOLCHAIN": "local", "XDG_CONFIG_HOME": str(folder / "configuration")}

    @functools.cache
    def command_for(runtime):
        if build := BUILDS.get(runtime):
            subprocess.run([installed(build[0]), *build[1:]], cwd=folder, env=environment, check=True)
        match runtime:
            case "jvm":
                return [installed("java"), "-Xmx{heap_mb}m", "-cp", str(folder), "Allocate"]
            case "node":
                return [installed("node"), "--max-old-space-size={heap_mb}", str(PROGRAMS / "allocate.js")]
            case "python":
                return [*LIMITED, sys.executable, str(PROGRAMS / "allocate.py")]
            case "go":
                return [*LIMITED_GO, str(folder / runtime)]
            case "r":
                return [*LIMITED, installed("Rscript"), str(PROGRAMS / "allocate.R")]
        return [*LIMITED, str(folder / runtime)]

    return command_for
