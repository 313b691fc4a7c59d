"""The estimate of the remaining time, under a simulated clock."""

import sys
from types import SimpleNamespace

import pytest

from pipeline.runtime import progress


@pytest.fixture
def run_stage(monkeypatch):
    """Return a function that runs a stage of 100,000 units from (seconds, units) pairs."""
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.seconds))

    def run_intervals(intervals):
        with progress.Progress(show_progress=True).track_stage("Fitting", 100_000) as advance:
            for seconds, unit_count in intervals:
                clock.seconds += seconds
                advance(unit_count)

    return run_intervals


def test_estimate_starts_at_five_percent_and_excludes_the_warmup(run_stage, capsys):
    run_stage([(20, 1), (500, 1999), (20, 2000), (20, 2000), (60, 2000)])
    assert capsys.readouterr().err.splitlines() == [
        "Fitting",
        "Fitting: 0%",
        "Fitting: 2%",
        "Fitting: 4%",
        "Fitting: 6%, about 0:15:40 left",  # 94,000 units at 40 s per 4,000
        "Fitting: 8%, about 0:25:33 left",  # 92,000 units at 100 s per 6,000
    ]


def test_terminal_shows_the_same_estimate(run_stage, monkeypatch):
    from rich.progress import Progress

    estimates = []
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(Progress, "update", lambda *_, estimate, **__: estimates.append(estimate))
    run_stage([(20, 1), (500, 1999), (20, 2000), (20, 2000)])
    assert estimates == ["", "", "", "about 0:15:40 left", ""]


@pytest.mark.parametrize(
    ("intervals", "expected"),
    [
        ([(1, 10_000)] * 9, [False] * 9),  # measured for under 10 s
        ([(20, 5000), (200, 5000), (20, 5000), (2, 5000)], [False] * 4),  # units of unequal cost
        ([(20, 25_000)] * 4, [False, False, True, False]),  # no time remains at the end
    ],
)
def test_estimate_needs_a_steady_rate(run_stage, monkeypatch, capsys, intervals, expected):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    run_stage(intervals)
    assert ["left" in line for line in capsys.readouterr().err.splitlines()[1:]] == expected
