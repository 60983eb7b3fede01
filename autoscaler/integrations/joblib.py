"""Importing this module registers the joblib backend "autoscaler", which runs joblib's batches on an `Executor`.

`joblib.parallel_config(backend="autoscaler", memory="1GiB")` passes its other keyword arguments to the `Executor`.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from joblib import register_parallel_backend
from joblib.parallel import AutoBatchingMixin, ParallelBackendBase

from autoscaler.model.errors import InvalidInput
from autoscaler.tasks.cores import usable_cores
from autoscaler.tasks.executor import Executor

__all__: list[str] = []


class _Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    default_n_jobs = -1
    supports_retrieve_callback = True

    def __init__(self, nesting_level: int | None = None, **executor_arguments: Any) -> None:
        super().__init__(nesting_level=nesting_level)
        self._max_workers: int | None = executor_arguments.pop("max_workers", None)
        self._arguments = executor_arguments
        self._executor: Executor | None = None

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        """A negative `n_jobs` counts back from `max_workers` if that is given, and otherwise from the usable cores."""
        if n_jobs == 0:
            raise InvalidInput("n_jobs: must not be 0")
        n_jobs = n_jobs or self.default_n_jobs
        return n_jobs if n_jobs > 0 else max((self._max_workers or usable_cores()) + 1 + n_jobs, 1)

    def configure(self, n_jobs: int | None = 1, parallel: object = None, **options_of_other_backends: Any) -> int:
        self.parallel, workers = parallel, self.effective_n_jobs(n_jobs)
        if workers > 1:  # With a single job, joblib runs the calls in this process.
            self._executor = Executor(workers, **self._arguments)
        return workers

    def submit(self, func: Callable[[], Any], callback: Callable[[Future[Any]], object] | None = None) -> Future[Any]:
        assert self._executor
        future = self._executor.submit(func)
        if callback:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        return future.result()

    def terminate(self) -> None:
        executor, self._executor = self._executor, None
        if executor:
            executor.shutdown()
        self.reset_batch_stats()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        if self._executor:
            workers = self._executor._max_workers
            self._executor._abort()
            self.terminate()
            if ensure_ready:
                self.configure(workers, self.parallel)


register_parallel_backend("autoscaler", _Backend)
