import pytest

from segcli.config import compose
from segcli.errors import UserError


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
