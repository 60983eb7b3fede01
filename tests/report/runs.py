"""Builds the events of a made-up run, one call at a time."""

import json
from dataclasses import asdict

from autoscaler import Event

HOSTILE = "</title></text></svg></td><script>document.title='run'</script><img src=x onerror=alert(1)>\"'&amp;"


class Run:
    def __init__(self, workers, profile="etl"):
        self.profile, self.events, self.time, self._attempts = profile, [], 0, {}
        self.add("defined")
        self.scale(workers)

    def at(self, time):
        self.time = time
        return self

    def add(self, kind, index=None, message="", **fields):
        if index is not None:
            number, memory_mb = self._attempts[index]
            fields = {"worker": f"{self.profile}-{index}", "attempt": number, "memory_mb": memory_mb, **fields}
        self.events.append(Event(len(self.events) + 1, self.time, kind, message or kind, self.profile, **fields))
        return self

    def scale(self, workers):
        return self.add("scaled", set_point=workers)

    def start(self, index, memory_mb=512, ready=True):
        self._attempts[index] = (self._attempts.get(index, (0, 0))[0] + 1, memory_mb)
        return self.add("started", index, ready=ready)

    def grow(self, index, memory_mb):
        self._attempts[index] = (self._attempts[index][0], memory_mb)
        return self.add("grown", index)

    def end(self, index, cause, peak_mb=None, **fields):
        return self.add("exited", index, cause=cause, peak_mb=peak_mb, **fields)

    def attempt(self, index, memory_mb, cause, peak_mb=None):
        return self.start(index, memory_mb).at(self.time + 10).end(index, cause, peak_mb)

    def lines(self):
        return [json.dumps(asdict(event)) + "\n" for event in self.events]

    def save(self, path):
        path.write_text("".join(self.lines()))
        return path
