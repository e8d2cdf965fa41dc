import json
import time

import pytest

import fastconv as fc
from tests.executor.batches import make_samples


def test_profile_accounts_for_time_and_flops(tmp_path):
    model = fc.Sequential([fc.Conv2D(32, 5, name="wide"), fc.ReLU(), fc.Flatten(), fc.Dense(4)], (8, 20, 20), seed=0)
    x, y = make_samples(model.graph, 256, has_labels=True)
    model.fit(x, y, epochs=1, batch_size=64)
    start_time = time.perf_counter()
    with fc.profile() as profile:
        model.fit(x, y, epochs=20, batch_size=64)
    seconds = time.perf_counter() - start_time
    rows = profile.rows()

    assert 0 < sum(row["seconds"] + row["wait_seconds"] for row in rows) < seconds
    forward = next(row for row in rows if (row["layer"], row["pass"]) == ("wide Conv2D", "forward"))
    assert forward["gflops"] * 1e9 * forward["seconds"] == pytest.approx(20 * 256 * 2 * 32 * 8 * 25 * 16 * 16)
    assert "weight gradient" in profile.table() and "input gradient" in profile.table()

    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {event["tid"] for event in events if event["ph"] == "X"} <= {e["tid"] for e in events if e["ph"] == "M"}
    assert "wide Conv2D forward" in {event["name"] for event in events}

    model.fit(x, y, epochs=1, batch_size=64)
    assert profile.rows() == rows
