"""Finds Java, and Hadoop's configuration and jars, where Hadoop's own commands look for them."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from autoscaler.model.errors import AutoscalerError, Reason, quoted

_CLASSPATH_TIMEOUT = 15.0
_JVM_LIBRARIES = ("lib/server/libjvm.so", "lib/server/libjvm.dylib")


@dataclass(frozen=True, slots=True)
class Installation:
    """What is needed to start a JVM that can load Hadoop's clients."""

    jvm_library: Path
    classpath: tuple[str, ...]
    java_options: tuple[str, ...]


def find_installation(environment: Mapping[str, str]) -> Installation:
    """Locates Java and Hadoop, or raises an error that says which variable to set."""
    java_home, library = _java(environment)
    configuration = _configuration(environment)
    classpath = _classpath({**environment, "JAVA_HOME": str(java_home), "HADOOP_CONF_DIR": str(configuration)})
    try:
        options = shlex.split(" ".join(environment.get(name, "") for name in ("HADOOP_OPTS", "HADOOP_CLIENT_OPTS")))
    except ValueError as error:
        raise _setup_error(f"cannot split HADOOP_OPTS and HADOOP_CLIENT_OPTS: {str(error).lower()}") from None
    return Installation(library, (str(configuration), *classpath), tuple(options))


def _java(environment: Mapping[str, str]) -> tuple[Path, Path]:
    advice = "install Java 11 or later, and set JAVA_HOME to its folder"
    if environment.get("JAVA_HOME"):
        home = Path(environment["JAVA_HOME"])
    elif program := shutil.which("java", path=environment.get("PATH")):
        home = Path(program).resolve().parent.parent
    else:
        raise _setup_error(f"YARN needs Java, and there is none on PATH; {advice}")
    for library in _JVM_LIBRARIES:
        if os.path.isfile(home / library):
            return home, home / library
    raise _setup_error(f"YARN needs Java, and {quoted(str(home), 200)} holds none that will do; {advice}")


def _configuration(environment: Mapping[str, str]) -> Path:
    advice = "set HADOOP_CONF_DIR to the folder that holds the cluster's yarn-site.xml"
    folder = environment.get("HADOOP_CONF_DIR") or environment.get("YARN_CONF_DIR")
    if not folder and environment.get("HADOOP_HOME"):
        folder = os.path.join(environment["HADOOP_HOME"], "etc", "hadoop")
    if not folder:
        raise _setup_error(f"Hadoop's configuration is missing; {advice}")
    if not os.access(Path(folder, "yarn-site.xml"), os.R_OK):
        raise _setup_error(f"Hadoop's configuration is missing from {quoted(folder, 200)}; {advice}")
    return Path(folder).absolute()


def _classpath(environment: Mapping[str, str]) -> list[str]:
    home = environment.get("HADOOP_HOME")
    program = (home and shutil.which(Path(home, "bin", "yarn"))) or shutil.which("yarn", path=environment.get("PATH"))
    advice = "set HADOOP_HOME to Hadoop's folder, or put its `yarn` command first on PATH"
    if not program:
        raise _setup_error(f"Hadoop's jars are missing; {advice}")
    try:
        result = subprocess.run(
            [program, "classpath"],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_CLASSPATH_TIMEOUT,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _setup_error(f"`{program} classpath` failed: {error}; {advice}") from None
    lines = os.fsdecode(result.stdout).strip().splitlines()
    if result.returncode or not lines:
        stderr = quoted(os.fsdecode(result.stderr).strip(), 300)
        raise _setup_error(f"`{program} classpath` gave no class path, and said {stderr}; {advice}")
    # Some distributions print warnings first.
    return [entry for entry in lines[-1].split(os.pathsep) if entry]


def _setup_error(message: str) -> AutoscalerError:
    return AutoscalerError(message, Reason.UNSUPPORTED)
