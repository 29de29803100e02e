"""`make gpu`'s script runs to its end. With tiny shapes its figures mean nothing, so none is looked at."""

from pathlib import Path


def test_every_row_is_checked_and_measured_and_a_failure_stops_no_other(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    import gpu

    monkeypatch.setattr(gpu, "PARTS", {"first": {"broken": lambda _: 1 / 0}, **gpu.PARTS})
    monkeypatch.setattr(gpu, "run_apart", gpu.run_part)
    monkeypatch.setattr(gpu, "release", lambda: None)
    broken, *rows = gpu.main(["--tiny"])
    assert (broken.figure, broken.verdict) == ("ZeroDivisionError", "FAILED")
    assert len(rows) >= 4 * 3 + 2 + 1 + 1
    assert all(row.verdict in ("met", "missed") for row in rows)
    assert "failed:" not in capsys.readouterr().out
