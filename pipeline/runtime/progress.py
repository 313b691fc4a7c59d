"""Optional progress output on standard error, as bars on a terminal or else as lines, and the log of a run."""

import json
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

lazy from rich import console, progress

ProgressCallback = Callable[[int], None]
_SECONDS_BETWEEN_LINES = 15
_WARMUP_FRACTION = 0.01  # includes compilation and the root area, so it is excluded from the rate
_MIN_ESTIMATE_FRACTION = 0.05
_MIN_MEASURED_SECONDS = 10
_SECONDS_BETWEEN_SAMPLES = 1
_MAX_RATE_RATIO = 1.5
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


class Progress:
    """Displays, times and logs the stages of a run. `stage_seconds` has the total duration of each, by name."""

    def __init__(self, show_progress: bool = False) -> None:
        self._is_visible = show_progress
        self.stage_seconds: dict[str, float] = {}
        self._log_path: Path | None = None
        self._pending_lines: list[str] = []

    @contextmanager
    def track_stage(self, name: str, total: int | None = None) -> Iterator[ProgressCallback]:
        """Time the stage `name`. Yield a callback that takes the number of newly completed units, out of `total`."""
        start_time = time.monotonic()
        self.log_event("stage began", stage=name)
        display = _display_bar if self._is_visible and sys.stderr.isatty() else _display_lines
        with display(name, total) if self._is_visible else nullcontext(lambda amount: None) as advance:
            yield advance
        seconds = time.monotonic() - start_time
        self.stage_seconds[name] = round(self.stage_seconds.get(name, 0) + seconds, 3)
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT
        self.log_event("stage ended", stage=name, seconds=round(seconds, 3), peak_mib=peak_bytes >> 20)

    @contextmanager
    def log_to_file(self, path: Path) -> Iterator[None]:
        """Append the pending events and those of the body to `path`, as one JSON object per line."""
        self._log_path = path
        try:
            yield
        except BaseException as error:
            with suppress(OSError):  # a full disk must not hide `error`
                self.log_event("failed", error=type(error).__name__)
            raise
        else:
            self.log_event("finished")
        finally:
            self._log_path = None

    def log_event(self, event: str, **fields: object) -> None:
        """Record `event` with a timestamp and `fields`. Outside `log_to_file`, it is buffered."""
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        self._pending_lines.append(json.dumps({"time": now, "event": event, **fields}) + "\n")
        if self._log_path:
            _append_lines(self._log_path, self._pending_lines)
            self._pending_lines.clear()


def _append_lines(path: Path, lines: list[str]) -> None:
    """Append all of `lines` or none, so that a full disk leaves no truncated line."""
    path.touch()
    previous_size = path.stat().st_size
    try:
        with path.open("a") as file:
            file.writelines(lines)
    except OSError:
        os.truncate(path, previous_size)
        raise


class _TimeEstimator:
    """Extrapolates the remaining time of a stage of `total` units from its mean rate after the warm-up.

    The first estimate waits until that rate is steady, since units such as tables or levels differ widely in cost.
    """

    def __init__(self, total: int | None) -> None:
        self.total = total
        self.completed = 0
        self._samples: list[tuple[float, int]] = []  # from the end of the warm-up: time in seconds, completed units
        self._is_steady = False

    def record_units(self, amount: int) -> str:
        """Record `amount` more units. Return the estimate as text, or "" if it is too early or too late for one."""
        self.completed += amount
        if not self.total or self.completed < _WARMUP_FRACTION * self.total:
            return ""
        now = time.monotonic()
        if not self._is_steady and (not self._samples or now - self._samples[-1][0] >= _SECONDS_BETWEEN_SAMPLES):
            self._samples.append((now, self.completed))
            self._is_steady = self.completed >= _MIN_ESTIMATE_FRACTION * self.total and self._has_steady_rate()
        if not self._is_steady:
            return ""
        start_time, start_count = self._samples[0]
        seconds = round((now - start_time) / (self.completed - start_count) * (self.total - self.completed))
        return f"about {timedelta(seconds=seconds)} left" if seconds > 0 else ""

    def _has_steady_rate(self) -> bool:
        """Whether the samples span enough time, and the rates in the two halves of that time are similar."""
        first, last = self._samples[0], self._samples[-1]
        if len(self._samples) < 3 or last[0] - first[0] < _MIN_MEASURED_SECONDS:
            return False
        middle = min(self._samples[1:-1], key=lambda sample: abs(2 * sample[0] - first[0] - last[0]))
        rates = [(end[1] - start[1]) / (end[0] - start[0]) for start, end in ((first, middle), (middle, last))]
        return 0 < max(rates) <= _MAX_RATE_RATIO * min(rates)


@contextmanager
def _display_lines(name: str, total: int | None) -> Iterator[ProgressCallback]:
    estimator = _TimeEstimator(total)
    last_print_time = time.monotonic()

    def report_progress(amount: int) -> None:
        nonlocal last_print_time
        estimate = estimator.record_units(amount)
        if total and amount and time.monotonic() - last_print_time > _SECONDS_BETWEEN_LINES:
            line = f"{name}: {estimator.completed / total:.0%}"
            print(f"{line}, {estimate}" if estimate else line, file=sys.stderr, flush=True)
            last_print_time = time.monotonic()

    print(name, file=sys.stderr, flush=True)
    yield report_progress


@contextmanager
def _display_bar(name: str, total: int | None) -> Iterator[ProgressCallback]:
    columns = (
        progress.TextColumn("{task.description:<28}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[estimate]}"),
    )
    estimator = _TimeEstimator(total)
    with progress.Progress(*columns, console=console.Console(stderr=True)) as display:
        task = display.add_task(name, total=total, estimate="")
        yield lambda amount: display.update(task, advance=amount, estimate=estimator.record_units(amount))
        display.update(task, total=1, completed=1, estimate="")
