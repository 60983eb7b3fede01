"""Kills the service again and again, while it is being scaled and its workers are being killed.

CHAOS_SEED picks other moments. With `-s` it prints what it did.
"""

import os
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from random import Random

import psutil
import pytest

from autoscaler import Client
from tests.recovery.harness import manager_pid
from tests.support.service import Service
from tests.support.waiting import PATIENCE, wait_until

SEED = int(os.environ.get("CHAOS_SEED", 1))
KILLS = 50
NAMES = ("etl", "web")
MOST_WORKERS = 4


class Chaos:
    def __init__(self, service, processes):
        self.service, self.processes = service, processes
        # Several starts in a row may be cut short.
        self.client = Client(state_dir=service.state_dir, retry_for=10 * PATIENCE)
        self.calm = threading.Event()
        self.acknowledged = {name: [0] for name in NAMES}
        self.counts = Counter()

    def scale(self):
        random = Random(f"{SEED} scale")
        while not self.calm.wait(random.uniform(0, 0.04)):
            name = random.choice(NAMES)
            history = self.acknowledged[name]
            # Always a change, so that each leaves an event.
            set_point = random.choice([count for count in range(MOST_WORKERS + 1) if count != history[-1]])
            self.client.scale(name, set_point)
            history.append(set_point)
            self.counts["directives"] += 1
            profiles = self.client.status(workers=False).profiles
            assert [profiles[name].set_point for name in NAMES] == [self.acknowledged[name][-1] for name in NAMES]

    def kill_workers(self):
        random = Random(f"{SEED} workers")
        while not self.calm.wait(random.uniform(0, 0.4)):
            with suppress(IndexError, psutil.NoSuchProcess):
                random.choice(self.processes.workers()).kill()
                self.counts["worker kills"] += 1

    def kill_service(self, scaling):
        random, service = Random(f"{SEED} service"), self.service
        time_to_start = 0.0
        for _ in range(KILLS):
            began, share = time.monotonic(), random.random()
            early = random.random() < 0.35 and time_to_start > 0
            if early:
                service.launch()
                # The first half of a start is the interpreter's, and touches nothing.
                time.sleep((0.5 + share / 2) * time_to_start)
            else:
                service.start()
                time_to_start, enough = time.monotonic() - began, self.counts["directives"] + random.randint(1, 6)
                wait_until(lambda enough=enough: self.counts["directives"] >= enough or scaling.done())
                time.sleep(0.1 * share)
            service.process.kill()
            self.counts["kills while serving" if not early or service.process.stdout.read() else "kills at start"] += 1
            assert service.wait() == -signal.SIGKILL, service.log.read_text()
            if random.random() < 0.1 and (pid := manager_pid(service.state_dir)):
                os.kill(pid, signal.SIGKILL)
                self.counts["manager kills"] += 1
            if scaling.done():
                scaling.result()


@pytest.mark.timeout(900)
def test_fifty_kills_lose_no_directive_and_double_or_leak_no_worker(tmp_path, witnesses, processes):
    pool_file = witnesses.pool_file(0, names=NAMES, profile="max_failures = 1000")
    with Service(tmp_path, pool_file) as service:
        service.kill()
        chaos, client = Chaos(service, processes), service.client
        with ThreadPoolExecutor() as threads, chaos.client:
            scaling, killing = threads.submit(chaos.scale), threads.submit(chaos.kill_workers)
            try:
                chaos.kill_service(scaling)
            finally:
                chaos.calm.set()
            service.start()
            scaling.result()
            killing.result()

        # Every directive took effect once, in order, though many were retried across a kill.
        events = [event for event in client.events(follow=False) if event.kind == "scaled"]
        for name, history in chaos.acknowledged.items():
            assert [event.set_point for event in events if event.profile == name] == history[1:]

        # A worker that was killed several times running may be backing off for a minute.
        client.wait_ready(timeout=60 + PATIENCE)

        def pool_agrees_with_the_process_table():
            profiles = client.status().profiles
            claimed = {each.native_id for name in NAMES for each in profiles[name].workers if each.state == "running"}
            wanted = sum(history[-1] for history in chaos.acknowledged.values())
            return len(claimed) == wanted and claimed == {str(process.pid) for process in processes.workers()}

        wait_until(pool_agrees_with_the_process_table, 60 + PATIENCE)
        assert len(processes.managers()) == 1
    wait_until(lambda: not processes.all())
    witnesses.check()
    assert witnesses.starts() and chaos.counts["worker kills"]
    print(f"seed {SEED}: {dict(chaos.counts)}, {len(witnesses.starts())} worker starts")
