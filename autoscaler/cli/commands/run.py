"""`autoscaler run`: builds a pool from a file or from flags, and runs it as a job."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autoscaler._util.gc import loading_grpc
from autoscaler.cli.render.text import Commands, add_json_flag, print_error
from autoscaler.model.errors import InvalidInput
from autoscaler.plugins.registry import BUILT_IN, DEFAULT_KIND, read_kind

if TYPE_CHECKING:
    from autoscaler.api.pool_file import PoolFile

_PROFILE = "worker"
_PROFILE_FLAGS = {
    "workers": ("N", "how many to run; each is a shard, numbered from 0 (default 1)"),
    "memory": ("SIZE", "what each starts with (default 512MiB)"),
    "max_memory": ("SIZE", "the most that one may grow to (default 64GiB, or all there is)"),
    "max_failures": ("N", "failures after which a worker is given up (default 5)"),
    "grace": ("DURATION", "the time between SIGTERM and SIGKILL (default 30s)"),
    "image": ("IMAGE", "the container image, on Kubernetes or Nomad"),
}
_SHIPMENT_FLAGS = {
    "files": ("--file", "put this file in each worker's folder; may be repeated"),
    "archives": ("--archive", "unpack this .zip, .tar, .tar.gz or .tgz there; may be repeated"),
}


def add_commands(commands: Commands) -> None:
    parser = commands.add_parser(
        "run",
        help="run workers in the foreground until each is done or has failed",
        usage="%(prog)s [options] POOL.toml\n       %(prog)s [options] [-n N] [--memory SIZE] -- COMMAND...",
    )
    parser.add_argument("pool_files", nargs="*", metavar="POOL.toml")
    parser.add_argument("--timeout", metavar="DURATION", help="stop and fail after this long")
    parser.add_argument("--fail-fast", action="store_true", help="stop as soon as one worker has failed")
    parser.add_argument("--report", type=Path, metavar="FILE", help="draw the run as one HTML page, however it ends")
    add_json_flag(parser, "print the summary as JSON, and all else on stderr")
    group = parser.add_argument_group("with a command in place of a pool file")
    for key, (metavar, help) in _PROFILE_FLAGS.items():
        group.add_argument(*(["-n"] if key == "workers" else []), _flag(key), metavar=metavar, help=help)
    for key, (flag, help) in _SHIPMENT_FLAGS.items():
        group.add_argument(flag, dest=key, action="append", metavar="PATH[#NAME]", help=help)
    kinds = ", ".join(BUILT_IN)
    group.add_argument("--manager", metavar="KIND", help=f"where to run: {kinds} or a plug-in (default {DEFAULT_KIND})")
    parser.set_defaults(handle=_run)


def _flag(key: str) -> str:
    return _SHIPMENT_FLAGS[key][0] if key in _SHIPMENT_FLAGS else "--" + key.replace("_", "-")


def _run(arguments: argparse.Namespace) -> int:
    with loading_grpc():
        from autoscaler.cli.commands.job import Job
    from autoscaler.config import parsers

    with parsers.located("--timeout"):
        timeout = None if arguments.timeout is None else parsers.timeout(arguments.timeout)
    keys = (*_PROFILE_FLAGS, *_SHIPMENT_FLAGS, "manager")
    flags = {key: getattr(arguments, key) for key in keys if getattr(arguments, key) is not None}
    if arguments.worker_command and not arguments.pool_files:
        file = _from_flags(arguments.worker_command, flags)
    elif len(arguments.pool_files) == 1 and not flags and arguments.worker_command is None:
        file = _from_file(arguments.pool_files[0])
    else:
        raise InvalidInput(
            "give either one pool file, or flags and a command after --, as in: autoscaler run -n 4 -- python work.py"
        )
    recorder = None
    if arguments.report:
        from autoscaler.report.recorder import Recorder

        recorder = Recorder(arguments.report)
    return Job(file, as_json=arguments.json, recorder=recorder).run(timeout, fail_fast=arguments.fail_fast)


def _from_file(path: str) -> PoolFile:
    from autoscaler.api.pool_file import read_pool_file
    from autoscaler.cli.preflight import check_against_machine

    file = read_pool_file(path)
    definitions, _ = check_against_machine(file)
    if not any(definition.workers for definition in definitions.values()):
        raise InvalidInput(f"{path}: profiles.{next(iter(file.profiles))}.workers: no profile has any; set it")
    return file


def _from_flags(command: list[str], flags: dict[str, Any]) -> PoolFile:
    from autoscaler.api.pool_file import PoolFile, anchored, check_sources
    from autoscaler.cli.preflight import launch_warnings
    from autoscaler.config import parsers
    from autoscaler.config.profile import PROFILE_READERS, Profile, ResolvedProfile, resolve
    from autoscaler.model.limits import MAX_WORKERS
    from autoscaler.model.protocol import Capability
    from autoscaler.plugins.settings import read_manager

    readers = PROFILE_READERS | {
        "workers": parsers.integer(1, MAX_WORKERS),
        "manager": read_kind,
    }
    settings: dict[str, Any] = {"workers": 1}
    for key, value in flags.items():
        with parsers.located(_flag(key)):
            settings[key] = readers[key](value)
    kind = settings.pop("manager", DEFAULT_KIND)
    manager = read_manager(kind)
    preview = manager.preview()
    if preview and settings.get("image") and Capability.IMAGES not in preview.info.capabilities:
        raise InvalidInput(f"--image: the {kind} manager runs no images; add --manager kubernetes or nomad")
    profiles = {_PROFILE: anchored(Profile(command, indexed=True, **settings), Path())}
    try:
        if preview:  # Report the machine's limit first, since raising --max-memory cannot help with that.
            ResolvedProfile(memory=settings.get("memory")).check_fits(
                f"profiles.{_PROFILE}", preview.info.max_memory_mb
            )
        definitions = resolve(profiles)
        check_sources(definitions, manager)
    except parsers.InvalidKey as error:
        if not error.key:
            raise InvalidInput(error.problem, error.reason) from None
        problem = error.problem.replace("max_memory", "--max-memory") if error.key == "memory" else error.problem
        raise InvalidInput(f"{_flag(error.key)}: {problem}", error.reason) from None
    for warning in launch_warnings(definitions[_PROFILE].spec, here=manager.runs_here):
        print_error(f"warning: {warning}")
    return PoolFile(Path(), "run", profiles, {"kind": kind})
