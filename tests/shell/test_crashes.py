"""Real SIGKILLs. `JAXPLAN_KILLS=200` makes this the long run."""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

KILLS = int(os.environ.get("JAXPLAN_KILLS", 3))
pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and SIGKILL")


@pytest.fixture
def attempt(tmp_path):
    """Runs the victim in a folder until it ends, or has had so many events. True if it ended."""
    command = [sys.executable, Path(__file__).with_name("victim.py"), tmp_path / "compiled"]
    with subprocess.Popen(command, stdin=-1, stdout=-1, text=True, bufsize=1) as server:

        def attempt(folder, events=None, delay=0.0):
            folder.mkdir(exist_ok=True)
            (folder / "events").write_text("")
            print(folder, file=server.stdin)
            pid, deadline = int(server.stdout.readline()), time.monotonic() + 300
            if events is not None:
                while len(lines(folder, "events")) < events and not lines(folder, "result"):
                    assert time.monotonic() < deadline
                    time.sleep(0.002)
                time.sleep(delay)
                os.kill(pid, signal.SIGKILL)
            print(file=server.stdin)
            status = int(server.stdout.readline())
            assert status in (0, -signal.SIGKILL)
            return bool(lines(folder, "result"))

        yield attempt


def lines(folder, name):
    """Those that are whole."""
    return (folder / name).read_text().split("\n")[:-1] if (folder / name).exists() else []


def test_a_killed_run_resumes_bit_identical_and_repeats_no_recorded_effect(attempt, tmp_path):
    calm, chance = tmp_path / "calm", random.Random(0)
    assert attempt(calm)
    kills = rounds = 0
    while kills < KILLS:
        folder, recorded, has_ended = tmp_path / str(rounds := rounds + 1), set(), False
        while not has_ended:
            before = len(lines(folder, "effects"))
            events = chance.randrange(len(lines(calm, "events")) // 2) if kills < KILLS else None
            has_ended = attempt(folder, events, chance.uniform(0, 0.02))
            kills += not has_ended
            # An effect's event comes after its entry in the journal.
            assert recorded.isdisjoint(lines(folder, "effects")[before:])
            recorded |= {line[7:] for line in lines(folder, "events") if line.startswith("effect ")}
        assert lines(folder, "result") == lines(calm, "result")
        ids = set(lines(folder, "effects"))  # Each store has its own, which no kill may change.
        assert len(ids) == len(set(lines(calm, "effects")))
        assert ids >= recorded != set()
    print(f"{kills} kills in {rounds} runs")
