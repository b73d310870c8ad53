"""What readers remark on shapes, and when a remark holds for so many that the labels must be wrong."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from segcli.data.notes import Notes, named
from segcli.data.samples import Sample
from segcli.errors import UserError
from segcli.wording import counted

BOXES = "Objects that have only a bounding box are filled as rectangles"
THIN = "Outlines too thin to enclose a pixel's centre are drawn as lines, one pixel wide"
OUTSIDE = "Outlines that reach far outside their image are cut at its edge"
RUN_ORDER = {
    order: f"Runs form whole objects only if they follow the {order}" for order in ("rows", "columns")
}
# The fraction of all objects past which a remark stops the run, and the message.
_STOPS = {
    OUTSIDE: (
        0.25,
        "Outlines reach far outside their image: {}. If the images were resized after labelling, use the "
        "originals. Otherwise, cut the outlines at the edge.",
    ),
    **{remark: (0.5, f"{remark}: {{}}. Set data.run_order={order}.") for order, remark in RUN_ORDER.items()},
}


def judge_remarks(samples: Sequence[Sample], partial: bool, notes: Notes) -> None:
    images, objects = defaultdict(list), Counter[str]()
    for sample in samples:
        objects.update(sample.mask.remarks)
        for remark in sample.mask.remarks:
            images[remark].append(sample.name)
    total = sum(sample.mask.objects for sample in samples)
    if not partial and 0 < objects[BOXES] == total:
        raise UserError(
            f"{samples[0].label_file}: these labels hold boxes but no outlines. "
            "Label the objects with polygons or a brush."
        )
    for remark, names in images.items():
        which = f"{counted(objects[remark], 'object')} in " * bool(objects[remark])
        which += named(names)
        if remark in _STOPS and objects[remark] > _STOPS[remark][0] * total:
            notes.problems.append(_STOPS[remark][1].format(which))
        else:
            notes.guesses.append(f"{remark}: {which}.")
