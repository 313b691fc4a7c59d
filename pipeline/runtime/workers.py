"""Runs independent tasks serially, in threads, in processes or on a cluster, with identical, ordered results."""

import os
import re
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain
from pathlib import Path
from typing import Self

from threadpoolctl import threadpool_limits
lazy import loky

from pipeline.errors import InputError
from pipeline.runtime.memory import retain_freed_memory
from pipeline.runtime.paths import find_existing_directory
lazy from pipeline.runtime import cluster

_MAX_BUNDLE_SIZE = 4
_MAX_THREADS = 4  # additional threads only wait for the GIL
# Threads inside a library would compete with the workers, and would make sums depend on the thread count.
_THREAD_VARIABLES = ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "POLARS_MAX_THREADS")
_MEMORY_PATTERN = re.compile(r"(\d+(?:\.\d+)?) *(?:([MGT])(i?)B?)?", re.IGNORECASE)


@dataclass(frozen=True)
class Resources:
    """Limits on the resources of a run. None of them changes a result. The field names are keys in `log.jsonl`.

    Attributes:
        workers: The number of worker processes, or None to choose it automatically.
        memory: The limit in bytes for all processes on this machine.
        scheduler: The address of a Dask scheduler.
    """

    workers: int | None = None
    memory: int | None = None
    scheduler: str | None = None

    @classmethod
    def from_options(cls, workers: int | None, memory: str | float | None = None, scheduler: str | None = None) -> Self:
        """Validate the options of a command. `memory` is a size such as "6GiB" or "800MB", or a number of GiB."""
        if workers is not None and not 1 <= workers <= 1024:
            raise InputError(f"workers must be from 1 to 1,024, not {workers}")
        if scheduler is not None:
            cluster.validate_address(scheduler)
        if memory is None:
            return cls(workers, None, scheduler)
        if not (match := _MEMORY_PATTERN.fullmatch(str(memory).strip())) or not float(match[1]):
            raise InputError(f"memory must be an amount such as 6GiB or 800MB, not {memory!r}")
        base, power = 1000 if match[3] == "" else 1024, 2 + "MGT".index((match[2] or "G").upper())
        return cls(workers, int(float(match[1]) * base**power), scheduler)

    @property
    def core_count(self) -> int:
        """The requested number of workers, or else the number of available CPUs."""
        return self.workers or int(loky.cpu_count())

    @property
    def thread_count(self) -> int:
        """The number of threads for work in the main process."""
        return min(self.core_count, _MAX_THREADS)


@dataclass(frozen=True)
class Workers:
    """Runs tasks on `executor`, or in the calling thread if that is None."""

    executor: Executor | None = None
    max_pending: int = 0  # submitted tasks, whose inputs are all in memory at once
    is_remote: bool = False

    def run_bundled_tasks[Result](self, tasks: Iterable[Callable[[], Result]], count: int) -> Iterator[Result]:
        """Yield the results of `count` tasks in order. Many tasks are bundled, so that shared data is sent once."""
        size = min(count // (8 * self.max_pending) + 1, _MAX_BUNDLE_SIZE) if self.executor else 1
        bundles = (partial(_run_bundle, bundle) for bundle in batched(tasks, size, strict=False))
        return chain.from_iterable(self.run_tasks(bundles))

    def run_tasks[Result](self, tasks: Iterable[Callable[[], Result]]) -> Iterator[Result]:
        """Yield the result of each of `tasks` in order, with at most `max_pending` submitted at a time."""
        if self.executor is None:
            yield from (task() for task in tasks)
            return
        pending: deque[Future[Result]] = deque()
        for task in tasks:
            pending.append(self.executor.submit(cluster.OpaqueTask(task) if self.is_remote else task))
            if len(pending) >= self.max_pending:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _run_bundle[Result](tasks: Iterable[Callable[[], Result]]) -> list[Result]:
    return [task() for task in tasks]


def run_in_threads[Result](thread_count: int, tasks: Iterable[Callable[[], Result]]) -> Iterator[Result]:
    """Yield the results of `tasks` in order. Suited to operations on large arrays, which release the GIL."""
    with ThreadPoolExecutor(thread_count) as executor:
        yield from Workers(executor if thread_count > 1 else None, thread_count).run_tasks(tasks)


@contextmanager
def start_threads(thread_count: int) -> Iterator[Workers]:
    """Yield workers that are `thread_count` threads of this process, with enough pending tasks to keep them busy."""
    with ThreadPoolExecutor(thread_count) as executor:
        yield Workers(executor if thread_count > 1 else None, 2 * thread_count)


def start_file_workers(resources: Resources, directory: Path) -> AbstractContextManager[Workers]:
    """Return workers that encode or parse files in `directory`: those of any cluster, or else threads.

    Such tasks release the GIL, so local processes would only add their memory and the cost of pickling.
    """
    return start_workers(resources, True, directory) if resources.scheduler else start_threads(resources.thread_count)


@contextmanager
def start_workers(resources: Resources, is_large: bool, directory: Path) -> Iterator[Workers]:
    """Yield the workers that `resources` specifies. Their tasks may use files in `directory`.

    With no worker count, a workload that `is_large` uses every core. A small one runs in this process, which avoids
    the cost of starting others.
    """
    if os.environ.get("OPENBLAS_NUM_THREADS") != "1":
        import scipy.linalg  # noqa: F401  (the limit applies only to loaded libraries, and numba may call this one)

    with threadpool_limits(1):
        if resources.scheduler:
            with cluster.connect_cluster(resources.scheduler, directory) as (executor, thread_count):
                yield Workers(executor, 4 * thread_count, is_remote=True)
        elif resources.workers == 1 or (resources.workers is None and not is_large):
            yield Workers()
        else:
            with _start_processes(resources.core_count) as executor:
                yield Workers(executor, 4 * resources.core_count)


def connect_optional_cluster(resources: Resources, output_directory: Path) -> AbstractContextManager[Workers | None]:
    """Return the workers of the cluster in `resources`, if any.

    Entering raises `InputError` if the cluster is unusable, or cannot read `output_directory`, which need not exist.
    """
    if not resources.scheduler:
        return nullcontext()
    return start_workers(resources, True, find_existing_directory(output_directory))


@contextmanager
def _start_processes(count: int) -> Iterator[Executor]:
    environment = dict.fromkeys(_THREAD_VARIABLES, "1")
    # loky replaces a worker that has grown by 300 MB. That follows one large sibling group, and is no leak.
    warnings.filterwarnings("ignore", "A worker was restarted", UserWarning)
    executor = loky.ProcessPoolExecutor(count, initializer=_set_up_worker, initargs=(os.getpid(),), env=environment)
    try:
        yield executor
    except BrokenExecutor:
        raise ChildProcessError("a worker died, perhaps for lack of memory; --memory limits their memory use") from None
    finally:
        executor.shutdown(kill_workers=True)


def _set_up_worker(parent_pid: int) -> None:
    retain_freed_memory()
    _start_watchdog(parent_pid)


def _start_watchdog(parent_pid: int) -> None:
    """Exit when the parent process does. A worker holds true counts and the key, so it must not outlive a run."""

    def poll_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=poll_parent, daemon=True).start()
