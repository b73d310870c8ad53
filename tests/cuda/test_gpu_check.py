import sys

import pytest
import torch

from scripts.gpu import on_gpu, parts, timing


def test_without_a_gpu_it_says_so_and_fails(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert on_gpu.run(list(on_gpu.PARTS)) == 1
    assert "no CUDA GPU" in capsys.readouterr().err


def test_a_failed_part_does_not_stop_the_others(monkeypatch, capsys):
    assert all(callable(getattr(parts, name)) for name in on_gpu.PARTS)
    scripts = {"parity": "exit(3)", "sanitizer": f"exit({on_gpu.SKIPPED})", "training": "pass"}
    run_within = on_gpu.run_within
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "no real GPU")
    monkeypatch.setattr(
        on_gpu, "run_within", lambda command, _: run_within([sys.executable, "-c", scripts[command[-1]]], 600)
    )
    assert on_gpu.run(list(scripts)) == 1
    outcomes = [line.split(" s  ")[1] for line in capsys.readouterr().out.splitlines()[-3:]]
    assert outcomes == ["FAILED with exit code 3", "skipped", "passed"]
    assert on_gpu.run(["sanitizer", "training"]) == 0


@pytest.mark.parametrize("seconds", [0, 0.1])
def test_a_part_that_hangs_is_ended(seconds):
    outcome = on_gpu.run_within([sys.executable, "-c", "import time; time.sleep(600)"], seconds)
    assert outcome.startswith("FAILED") and "time" in outcome


def test_the_parts_that_compile_run_on_a_cpu(monkeypatch, capsys):
    """This keeps their Python alive. It is here because tracing is slow under the emulator's sanitizers."""
    cpu = torch.device("cpu")
    parts.compiled(cpu, backend="eager")
    monkeypatch.setattr(timing, "SETTINGS", timing.SETTINGS[:1])  # stock LRN has no float16 on a CPU
    timing.report(cpu, (1, 8, 4, 8), repeats=1, compiler="eager")
    assert capsys.readouterr().out.count("×") == 2 * 6
