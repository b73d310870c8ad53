"""The list of runs, and the file that keeps what each one scored."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import yaml

RUNS, RESULTS = Path(__file__).with_name("runs.yaml"), Path(__file__).with_name("results.jsonl")


@dataclass(frozen=True)
class DataSet:
    folder: str
    settings: list[str] = field(default_factory=list)
    every: int = 1  # Above 1, only every such training image is kept, and no validation images.
    objects: int | None = None  # the index of the class whose object F1 and total area are scored too
    strokes: int = 0  # Above 0, so many simulated strokes on each class replace each training mask.


@dataclass(frozen=True)
class Row:
    data: str
    model: str
    time: str
    seeds: list[int] = field(default_factory=lambda: [0])
    settings: list[str] = field(default_factory=list)
    teacher: str | None = None  # the name of the row whose first run teaches
    unlabelled: bool = False  # whether the training images that `every` leaves out are used without labels
    int8: bool = False  # whether the int8 export is scored too

    @property
    def options(self) -> list[str]:
        return [*self.settings, *["--teacher"] * bool(self.teacher), *["--unlabelled"] * self.unlabelled]

    @property
    def name(self) -> str:
        return " ".join([self.data, self.model, self.time, *self.options])


@dataclass(frozen=True)
class Result:
    row: str
    seed: int
    cpu: str
    torch: str
    steps: int
    peak_gb: float | None
    split: str
    scores: dict[str, float]
    release: bool = False  # whether the last release trained it, and not today's code
    features: str | None = None  # the encoder's size and the patch that the recipe chose

    @property
    def machine(self) -> str:
        return f"{self.cpu}, torch {self.torch}"

    @property
    def key(self) -> tuple[str, int, str, bool]:
        return self.row, self.seed, self.machine, self.release


def read_runs() -> tuple[dict[str, DataSet], list[Row]]:
    listed = yaml.safe_load(RUNS.read_bytes())
    return {name: DataSet(**each) for name, each in listed["sets"].items()}, [
        Row(**r) for r in listed["runs"]
    ]


def read_results(file: Path = RESULTS) -> list[Result]:
    return [Result(**json.loads(line)) for line in file.read_bytes().splitlines()]


def record(result: Result, file: Path = RESULTS) -> None:
    """Replaces that run's earlier result on the same machine."""
    kept = [old for old in read_results(file) if old.key != result.key]
    results = sorted([*kept, result], key=lambda each: each.key)
    file.write_text("".join(f"{json.dumps(asdict(each))}\n" for each in results), encoding="utf-8")
