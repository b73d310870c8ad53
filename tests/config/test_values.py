import pytest

from segcli.config import compose
from segcli.errors import UserError
from segcli.training.planning.sweep import combinations


def multiplying(levels):
    """A list that stands for 10**levels values. Five levels are past the limit, yet safe without one."""
    lists = [f"&a{n} [{', '.join([f'*a{n - 1}' if n else 'x'] * 10)}]" for n in range(levels)]
    return f"[{', '.join(lists)}]"


@pytest.mark.parametrize("key", ["data.classes", "train.crop", "loss.class_weights", "model.widths"])
def test_aliases_that_multiply_are_refused_in_a_setting(key):
    with pytest.raises(UserError, match=rf"^{key} is not possible: its aliases .* Write out the values"):
        compose([f"{key}={multiplying(5)}"])


@pytest.mark.parametrize(
    "content",
    [
        f"data.remap: {multiplying(5)}",
        f"model: {multiplying(5)}",
        f"? {multiplying(5)}\n: 1",
        f"data.remap: '{multiplying(5)}'",
        f"data.remap: [&long {'x' * 1000}{', *long' * 1000}]",
    ],
    ids=["value", "group", "key", "quoted", "long text"],
)
def test_aliases_that_multiply_are_refused_in_a_file(content, tmp_path):
    (tmp_path / "mine.yaml").write_text(content)
    with pytest.raises(UserError, match="its aliases") as caught:
        compose(file=tmp_path / "mine.yaml")
    assert "mine.yaml" in str(caught.value)


def test_a_few_aliases_read_as_the_values_written_out(tmp_path):
    (tmp_path / "mine.yaml").write_text("model.widths: &sides [&side 32, *side]\ntrain.crop: *sides\n")
    assert compose(file=tmp_path / "mine.yaml") == compose(["model.widths=[32,32]", "train.crop=[32,32]"])


@pytest.mark.parametrize(
    ("call", "seeds"), [("range(3)", [0, 1, 2]), ("range(1, 6, 2)", [1, 3, 5]), ("choice(4,2)", [4, 2])]
)
def test_hydras_sweeps_are_expanded(call, seeds):
    with pytest.raises(UserError, match="with -m"):
        compose([f"seed={call}"])
    assert [compose(settings).seed for settings in combinations([f"seed={call}"]).values()] == seeds


@pytest.mark.parametrize("call", ["range(1000000000000)", "range(0)", "range(0,1,0)", "range()", "range(1"])
def test_an_endless_empty_or_broken_sweep_is_refused(call):
    with pytest.raises(UserError, match="sweep"):
        combinations([f"seed={call}"])


def test_a_windows_path_needs_single_quotes(tmp_path):
    file, line = tmp_path / "mine.yaml", r'train.init: "C:\Users\ann\run"'
    file.write_text(line)
    with pytest.raises(UserError, match=r"mine\.yaml, line 1.*single quotes"):
        compose(file=file)
    file.write_text(line.replace('"', "'"))
    assert compose(file=file).train.init == r"C:\Users\ann\run"
