"""Plants mistakes in the training masks, and counts how many `segcli audit` ranks first.

python -m scripts.scoring.audits DATA [TIME]    # DATA holds the folders of runs.yaml
"""

import json
import sys
from pathlib import Path

from scripts.scoring.planting import PLANTS, with_mistakes
from scripts.scoring.rounds import opened
from segcli.config import compose
from segcli.labelling.audit import audit
from segcli.labelling.features import better_model

RESULTS = Path(__file__).with_name("audits.jsonl")
SETS, SEEDS = ("leaves", "pores", "CamVid"), (1, 2)  # The method was chosen on seed 0.


def main(data: Path, time: str | None = None) -> None:
    lines = []
    for name in SETS:
        splits, model = opened(name, data)
        config = compose(["model=dinov2", "device=cpu", f"train.time={time or 'null'}"])
        for seed in SEEDS:
            split, planted = with_mistakes(splits["train"], seed)
            chosen = better_model(model, config, split, open_encoder=True) if time else model
            first = dict(audit(split, chosen).ranked[: len(planted)])
            for kind in (plant.__name__ for plant in PLANTS):
                indices = [index for index in planted if planted[index] == kind]
                found = [first[index].kind for index in indices if index in first]
                counts = {"planted": len(indices), "first": len(found), "named": found.count(kind)}
                lines.append(json.dumps({"data": name, "seed": seed, "kind": kind, **counts}))
                print(lines[-1], flush=True)
    RESULTS.with_stem(f"audits-{time}" if time else RESULTS.stem).write_text(
        "".join(f"{line}\n" for line in lines), encoding="utf-8"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:3])
