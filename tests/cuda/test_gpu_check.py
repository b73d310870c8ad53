"""The check for a real GPU must fail when the kernels are wrong. Here it meets wrong ones on a CPU."""

import functools
import json
import os
import sys
from importlib import metadata
from unittest import mock

import pytest
import torch
from packaging.utils import canonicalize_name

from scripts.gpu import on_gpu, packages, parity, parts, timing, workflow
from segcli import backends
from segcli.backends.reference import REFERENCE

CPU = torch.device("cpu")


@pytest.fixture
def a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "no real GPU")


def spoiled(method, output, where=...):
    """Runs ops on the reference, except that `method` adds 0.01 to its argument number `output`."""

    def wrong(*arguments):
        getattr(REFERENCE, method)(*arguments)
        arguments[output][where] += 0.01

    backend = mock.Mock(wraps=REFERENCE, dtypes=parity.DTYPES, **{method: wrong})
    backend.name = "CUDA kernels, spoiled"
    return backends.use(backend)


def test_without_a_gpu_it_says_so_and_fails(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert on_gpu.run(list(on_gpu.PARTS)) == 1
    assert "no CUDA GPU" in capsys.readouterr().err


def test_a_failed_part_does_not_stop_the_others(a_gpu, monkeypatch, capsys):
    assert all(callable(getattr(parts, name)) for name in on_gpu.PARTS)
    scripts = {"parity": "exit(3)", "sanitizer": f"exit({on_gpu.SKIPPED})", "training": "pass"}
    run_within = on_gpu.run_within
    monkeypatch.setattr(
        on_gpu, "run_within", lambda command, _: run_within([sys.executable, "-c", scripts[command[-1]]], 600)
    )
    assert on_gpu.run(list(scripts)) == 1
    outcomes = [line.split(" s  ")[1] for line in capsys.readouterr().out.splitlines()[-3:]]
    assert outcomes == ["FAILED with exit code 3", "skipped", "passed"]
    assert on_gpu.run(["sanitizer", "training"]) == 0


def test_a_part_that_hangs_is_ended():
    outcome = on_gpu.run_within([sys.executable, "-c", "import time; time.sleep(600)"], 0.1)
    assert outcome.startswith("FAILED") and "time" in outcome


def test_a_slow_part_takes_no_time_from_the_others(a_gpu, monkeypatch):
    granted = []
    monkeypatch.setattr(on_gpu, "time", mock.Mock(monotonic=lambda: sum(granted)))
    monkeypatch.setattr(on_gpu, "run_within", lambda _, seconds: granted.append(seconds) or "passed")
    on_gpu.run(list(on_gpu.PARTS))
    assert granted == [on_gpu.PART_SECONDS] * len(on_gpu.PARTS) and on_gpu.PART_SECONDS < 600


def test_a_part_leaves_no_process_behind(tmp_path):
    """The pipe ends when the last process that holds it does."""
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        command = ["sh", "-c", 'exec >"$0"; (sleep 20; echo still here) &', str(pipe)]
        assert on_gpu.run_within(command, 600) == "passed"
        os.set_blocking(reader.fileno(), True)
        assert reader.read() == b""


def test_a_part_runs_only_on_the_kernels(monkeypatch):
    monkeypatch.setattr(parts, "parity", part := mock.Mock())
    with backends.use("reference"), pytest.raises(AssertionError, match="not in use"):
        parts.run("parity", CPU)
    with spoiled("lrn", 1):
        parts.run("parity", CPU)
    part.assert_called_once_with(CPU)


@pytest.mark.parametrize(
    ("method", "output", "words"),
    [
        ("max_pool", 1, "max_pool, .*result"),
        ("unpool", 2, "unpool, .*result"),
        ("gather", 2, "unpool, .*gradient"),
        ("avg_pool", 1, "avg_pool, .*result"),
        ("avg_pool_backward", 1, "avg_pool, .*gradient"),
        ("lrn", 1, "lrn, .*result"),
        ("lrn_backward", 2, "lrn, .*gradient"),
        ("loss_backward", 4, "cross_entropy_mean, .*gradient"),
    ],
)
def test_parity_names_a_kernel_that_is_slightly_wrong(monkeypatch, method, output, words):
    one_case = functools.partial(parity.differences, dtypes=[torch.float32], layouts=["channels_last"])
    monkeypatch.setattr(parts, "differences", one_case)
    with spoiled(method, output), pytest.raises(AssertionError, match=words):
        parts.parity(CPU, [(1, 3, 4, 5)])


@pytest.mark.parametrize(
    ("part", "where"),
    [
        (functools.partial(parts.large, image=(1, 4, 4, 4), images=2), -1),
        (parts.side_stream, ...),
        (parts.other_thread, ...),
    ],
    ids=["large", "side_stream", "other_thread"],
)
def test_the_other_parts_see_a_wrong_gradient(part, where):
    with spoiled("gather", 2, where), pytest.raises(AssertionError, match=r"gradient:|last image differs"):
        part(CPU)


def test_prediction_sees_the_rounding_of_tf32(monkeypatch):
    def with_ten_bits(run, _):
        def convolve(layer, x, weight, bias):
            return exact(layer, x.half().float(), weight.half().float(), bias)

        exact = torch.nn.Conv2d._conv_forward
        return mock.patch.object(torch.nn.Conv2d, "_conv_forward", convolve)(run.__call__)

    with backends.use("reference"):
        parts.prediction(CPU)
        monkeypatch.setattr("segcli.devices.in_full_float32", with_ten_bits)
        with pytest.raises(AssertionError, match="more than float32"):
            parts.prediction(CPU)


@pytest.mark.parametrize(
    ("part", "words"),
    [(parts.training, "did not fall"), (parts.paper_basic, "did not halve"), (parts.same_steps, "rounding")],
)
def test_training_fails_if_the_gpu_learns_nothing(part, words, monkeypatch, tmp_path):
    commands = []

    def train(*arguments):
        commands.append(arguments)
        (run := arguments[-1]).mkdir()
        score = 0.1 if "device=cuda" in arguments else 0.5
        line = {"step": 9, "train_loss": 1.0, "loss": 1.2 - score, "mean_iou": score}
        (run / "metrics.jsonl").write_text(json.dumps(line))

    monkeypatch.setattr(workflow, "segcli", train)
    monkeypatch.setattr(parts, "PACKED_IMAGES", tmp_path)
    with pytest.raises(AssertionError, match=words):
        part(torch.device("cuda"))
    assert "device=cuda" in commands[0]


@pytest.mark.parametrize("part", [parts.paper_basic, parts.same_steps])
def test_the_parts_on_real_images_are_skipped_without_them(part, monkeypatch, tmp_path):
    monkeypatch.setattr(parts, "PACKED_IMAGES", tmp_path / "data")
    with pytest.raises(SystemExit, match=str(on_gpu.SKIPPED)):
        part(CPU)


@pytest.mark.slow
@pytest.mark.parametrize("part", [workflow.segment_shapes, workflow.count_discs])
def test_the_whole_commands_pass_on_a_cpu_with_what_a_pack_holds(part, tmp_path, monkeypatch):
    owners = metadata.packages_distributions().items()
    absent = [module for module, names in owners if canonicalize_name(names[0]) in packages.LEFT_OUT]
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({absent}))")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    small = "model.encoder=test_vit", "model.widths=[16,16,16,16]", "train.crop=96", "train.batch_size=4"
    part("cpu", 300, (*workflow.DEFAULT_MODEL, *small))


def test_the_sanitizer_is_skipped_if_missing_and_heeded_if_not(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(SystemExit, match=str(on_gpu.SKIPPED)):
        parts.sanitizer(CPU)
    program = tmp_path / "compute-sanitizer"
    program.write_text('#!/bin/sh\n[ "$1 $2" != "--tool=racecheck --error-exitcode=1" ]\n')
    program.chmod(0o755)
    with pytest.raises(AssertionError, match=r"objects: racecheck$"):
        parts.sanitizer(CPU)
    program.write_text("#!/bin/sh\necho Error: Device not supported; exit 255\n")
    with pytest.raises(SystemExit, match=str(on_gpu.SKIPPED)):
        parts.sanitizer(CPU)


def test_the_benchmarks_rivals_compute_the_same():
    x = parity.make_input((2, 8, 4, 8), torch.float32, "nchw", CPU) * 10
    for contest in timing.contests(x).values():
        ours, stock = (parity.forward_and_backward(op, x) for op in (contest.ours, contest.stock))
        torch.testing.assert_close(ours, stock)


def test_the_benchmarks_figures_follow_from_the_times(monkeypatch, capsys):
    monkeypatch.setattr(timing, "SETTINGS", timing.SETTINGS[:1])
    monkeypatch.setattr(timing, "seconds", lambda *_: 0.001)  # of the copy
    times = [0.002, 0.006, 0.003] * 5 + [RuntimeError("no compiler")]  # ours, eager and compiled
    monkeypatch.setattr(timing, "both_passes", mock.Mock(side_effect=times))
    monkeypatch.setattr(torch, "compile", mock.Mock())
    with pytest.raises(AssertionError, match="1 benchmarks failed"):
        timing.report(CPU, (1, 8, 4, 8))
    rows = {row.split()[0]: row.split()[1:] for row in capsys.readouterr().out.splitlines()}
    # LRN moves five maps, and a copy two.
    assert rows["lrn"] == ["2.000", "125%", "3.00×", "1.50×"]


def test_a_time_includes_the_wait_for_the_device(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(timing, "time", mock.Mock(perf_counter=lambda: sum(clock)))
    monkeypatch.setattr(torch.cpu, "synchronize", lambda: clock.append(6))
    assert timing.seconds(lambda: clock.append(1), CPU, repeats=2) == 4


@pytest.mark.slow
def test_the_parts_that_compile_run_on_a_cpu(monkeypatch, capsys):
    """It is here because tracing is slow under the emulator's sanitizers."""
    graphs = []
    parts.compiled(CPU, backend=lambda graph, _: graphs.append(graph) or graph)
    assert len(graphs) == 1
    with spoiled("lrn_backward", 2), pytest.raises(AssertionError, match="gradient"):
        parts.compiled(CPU, backend="eager")
    monkeypatch.setattr(timing, "SETTINGS", timing.SETTINGS[:1])  # stock LRN has no float16 on a CPU
    timing.report(CPU, (1, 8, 4, 8), repeats=1, compiler="eager")
    assert capsys.readouterr().out.count("×") == 2 * 6
