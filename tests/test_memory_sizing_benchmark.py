import pytest

from autoscaler import MemorySizer
from benchmarks import memory_sizing as benchmark

GIB = 2**30
HOUR = 3_600_000


def test_a_trace_is_scored_in_the_order_of_submission(tmp_path):
    rows = [
        ("process", "submit", "memory", "peak_rss", "realtime"),
        ("a", 2, 64 * GIB, 3 * GIB, HOUR),
        ("a", 1, 4 * GIB, GIB, 2 * HOUR),
        ("a", 0, GIB, "-", HOUR),
        ("b", 3, GIB, GIB, 0),
    ]
    (path := tmp_path / "nextflow-small.csv").write_text("\n".join(";".join(map(str, row)) for row in rows))
    types = benchmark.read_trace(path)
    assert benchmark.replay(benchmark.SIZERS["Request"], types) == (3 * 2 + 1, 0)
    assert benchmark.replay(benchmark.SIZERS["p95"], types) == (3 * 2 + (1 + 2 + 1), 1)


@pytest.mark.parametrize("load", ["Nearly constant", "Bimodal", "Rising eightfold", "Wandering", "In runs of about 30"])
def test_where_peaks_have_a_pattern_the_sizer_wastes_far_less_than_any_baseline(load):
    types = benchmark.synthetic(seeds=1, count=600)[load]
    best = min(benchmark.replay(make, types) for make in benchmark.SIZERS.values() if make is not MemorySizer)
    assert benchmark.replay(MemorySizer, types).gib_hours < 0.65 * best.gib_hours
