import pytest
from hypothesis import given
from hypothesis import strategies as st

from segcli.config import Config, amend, compose, flatten, to_yaml
from segcli.config.cards import choices
from segcli.config.values import GROUPS, as_typed
from segcli.errors import UserError


@pytest.mark.parametrize("choice", [f"{group}={name}" for group in GROUPS for name in choices(group)])
def test_every_group_composes_and_reads_back(choice, tmp_path):
    config = compose([choice], data_dir=tmp_path)
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    assert to_yaml(compose(file=tmp_path / "config.yaml")) == to_yaml(config)


def test_the_default_model_depends_on_having_data(tmp_path):
    assert compose() == Config()
    assert compose().model.name == "mini"
    assert compose(data_dir=tmp_path).model.name == "dinov2"


def test_the_papers_recipe():
    config = compose(["experiment=paper_basic"])
    assert (config.model.name, config.loss.class_weights) == ("basic", "median")
    train = config.train
    assert (train.optimizer, train.lr, train.momentum, train.batch_size) == ("sgd", 0.1, 0.9, 12)
    assert compose(["experiment=paper_basic", "loss=focal"]).loss.name == "focal"


def test_later_layers_win(tmp_path):
    file = tmp_path / "settings.yaml"
    file.write_text("model: basic\ntrain:\n  lr: 1e-3\n  epochs: 2\ntrain.crop: [64, 32]\n")
    config = compose(["train.epochs=5", "model.lrn=false"], file=file)
    assert (config.train.lr, config.train.epochs, config.train.crop) == (1e-3, 5, [64, 32])
    assert (config.model.name, config.model.lrn) == ("basic", False)
    assert compose(["model.pool=avg", "model=vgg16"]).model.pool == "avg"


def test_another_model_starts_from_its_own_defaults():
    assert amend(compose(["model=basic"]), ["model=vgg16"]).model == compose(["model=vgg16"]).model


@given(st.text(max_size=12).filter(lambda text: text != "null" and text[:1] not in ("'", '"')))
def test_text_arrives_as_typed(text):
    assert compose([f"train.init={text}"]).train.init == text


@pytest.mark.parametrize(
    "text", ["2024_01", "no", "010", "${oc.env:HOME}", "a,b=(c) #é", "[h,w]", "~", "???"]
)
def test_text_survives_the_saved_config(text, tmp_path):
    (tmp_path / "config.yaml").write_text(to_yaml(compose([f"train.init={text}"])), encoding="utf-8")
    assert compose(file=tmp_path / "config.yaml").train.init == text


def test_class_names_are_not_typed_by_yaml():
    assert list(compose(["data.classes=[no,010,1e3]"]).data.classes) == ["no", "010", "1e3"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.lrr=1", r"no setting train\.lrr\. Did you mean train\.lr\?"),
        ("+train.lrr=1", r"Did you mean train\.lr\?"),
        ("epochs=3", r"Did you mean train\.epochs\?"),
        ("model=vgg", "Did you mean vgg16"),
        ("train.optimizer=adam", "Did you mean adamw"),
        ("train.lr=nan", "finite number"),
        ("train.lr=0", "above 0"),
        ("train.lr=1e-3,3e-3", "-m"),
        ("train.epochs=1.5", "whole number"),
        ("train.batch_size=0", "from 1 to"),
        ("train.batch_size=1e9", "from 1 to 65536"),
        ("train.epochs=0", "1 or more"),
        ("model.widths=[8,100000]", "at most 4096"),
        ("model.patch=8", "mini has no patches"),
        ("train.crop=[1,2,3]", r"\[height,width\]"),
        ("train.time=10", "give a unit"),
        ("loss.gamma=1", "only loss=focal"),
        ("augment.hflip=maybe", "true or false"),
        ("seed=null", "whole number"),
        ("device=gpu", "cuda"),
        ("train", "KEY=VALUE"),
    ],
)
def test_a_mistake_gets_its_cure(override, message):
    with pytest.raises(UserError, match=message):
        compose([override])


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), ("10m", 600), ("1h30m", 5400), ("0.5h", 1800)])
def test_durations(text, seconds):
    assert compose([f"train.time={text}"]).train.seconds == seconds


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"train:\n  lrr: 1\n", r"Did you mean train\.lr"),
        (b"seed: 1\nseed: 2\n", "line 2.*set twice"),
        (b"train: [1\n", "not valid YAML"),
        (b"train.lr: 1\ntrain:\n  lr: 2\n", r"train\.lr twice"),
        (b"model: vgg\n", "Did you mean vgg16"),
        (b"train: 5\n", "section of settings"),
        (b"", "no settings"),
        (b"seed: \xe9\n", "UTF-8"),
    ],
)
def test_a_bad_file_is_named(content, message, tmp_path):
    (tmp_path / "mine.yaml").write_bytes(content)
    with pytest.raises(UserError, match=message) as caught:
        compose(file=tmp_path / "mine.yaml")
    assert "mine.yaml" in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(encoding, tmp_path):
    (tmp_path / "mine.yaml").write_bytes("train:\r\n  epochs: 3\r\n".encode(encoding))
    assert compose(file=tmp_path / "mine.yaml").train.epochs == 3


def test_a_file_may_choose_a_model_and_set_its_keys_as_the_command_line_does(tmp_path):
    file = tmp_path / "mine.yaml"
    file.write_text("model.widths: [8, 8]\nmodel: basic\ntrain.epochs: NULL\n")
    assert compose(file=file) == compose(["model=basic", "model.widths=[8,8]"])


def test_naming_a_model_keeps_the_settings_given_with_it():
    assert amend(Config(), ["model.widths=[8,8]", "model.name=basic"]).model.widths == [8, 8]


def test_a_value_like_none_of_the_choices_gets_no_guess():
    with pytest.raises(UserError, match=r"not one of focal, nll\.$"):
        compose(["loss=dice"])


def test_values_are_shown_as_they_can_be_typed():
    config = compose(["experiment=paper_basic", "data=camvid", "data.remap={1: 2}"])
    assert compose([f"{key}={as_typed(value)}" for key, value in flatten(config).items()]) == config
