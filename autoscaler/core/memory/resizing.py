"""Which of a profile's waiting requests are worth making again at the size that it has learnt."""

from __future__ import annotations

from autoscaler.core.memory.learning import MemoryHistory, lessons_of, next_memory_mb
from autoscaler.core.state.cluster import Cluster
from autoscaler.core.state.ledger import ProfileState, Worker, WorkerState

_TOO_SMALL = 0.9
_TOO_LARGE = 1.25
_REQUESTS_PER_LESSON = 10


def may_shrink(worker: Worker) -> bool:
    """Not while it has work to repeat."""
    return worker.completed or not worker.last_exit


def unreviewed_lessons(profile: ProfileState) -> MemoryHistory | None:
    lessons = lessons_of(profile)
    return lessons if lessons and lessons["count"] > lessons["reviewed"] else None


def take_missized(profile: ProfileState, lessons: MemoryHistory, cluster: Cluster) -> list[Worker]:
    """Marks the lessons as reviewed."""
    just_ended, lessons["reviewed"] = lessons["count"] - lessons["reviewed"], lessons["count"]
    # The queue is gone through at once while little is known, and later at a bounded cost for each lesson.
    due = min(lessons["resized"] // 4, profile.counts[WorkerState.PENDING] // _REQUESTS_PER_LESSON)
    if profile.spec.gang != "none" or lessons["count"] - lessons["resized"] < due:
        return []
    lessons["resized"] = lessons["count"]

    waiting = [(worker.container, worker) for worker in profile.lowest_first(WorkerState.PENDING) if worker.container]
    waiting.sort(key=lambda each: each[0].id)
    # Those at the head of the queue may be starting this moment, in room that has just been freed.
    head = max(just_ended, sum(profile.counts[WorkerState.STARTING : WorkerState.VACANT]))
    missized = []
    for container, worker in waiting[head:]:
        ratio = container.memory_mb / next_memory_mb(worker, cluster.worker_cap_mb(profile.launch_spec, worker.node))
        if not worker.predecessor and (ratio < _TOO_SMALL or (ratio > _TOO_LARGE and may_shrink(worker))):
            missized.append(worker)
    return missized
