"""Class tables of public data sets that come without one."""

from segcli.data.classes.tables import ClassTable, Row
from segcli.data.spec import Color


def voc_color(index: int) -> Color:
    """Pascal VOC's palette, which deals the index's bits out to red, green and blue."""
    red, green, blue = (
        sum((index >> (3 * bit + part) & 1) << (7 - bit) for bit in range(3)) for part in range(3)
    )
    return red, green, blue


VOC_COLORS = set(map(voc_color, range(256)))
_VOC_NAMES = (
    "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike "
    "person pottedplant sheep sofa train tvmonitor"
)
_VOC = [*enumerate(_VOC_NAMES.split()), (255, "void")]
PASCAL_VOC = ClassTable(
    tuple(Row(n, v, voc_color(v)) for v, n in _VOC), "the Pascal VOC table", tentative=True
)

_CITYSCAPES = (
    Row("road", 7, (128, 64, 128)),
    Row("sidewalk", 8, (244, 35, 232)),
    Row("building", 11, (70, 70, 70)),
    Row("wall", 12, (102, 102, 156)),
    Row("fence", 13, (190, 153, 153)),
    Row("pole", 17, (153, 153, 153)),
    Row("traffic light", 19, (250, 170, 30)),
    Row("traffic sign", 20, (220, 220, 0)),
    Row("vegetation", 21, (107, 142, 35)),
    Row("terrain", 22, (152, 251, 152)),
    Row("sky", 23, (70, 130, 180)),
    Row("person", 24, (220, 20, 60)),
    Row("rider", 25, (255, 0, 0)),
    Row("car", 26, (0, 0, 142)),
    Row("truck", 27, (0, 0, 70)),
    Row("bus", 28, (0, 60, 100)),
    Row("train", 31, (0, 80, 100)),
    Row("motorcycle", 32, (0, 0, 230)),
    Row("bicycle", 33, (119, 11, 32)),
)
_UNSCORED = sorted({*range(34), 255} - {row.value for row in _CITYSCAPES})
CITYSCAPES_IDS = ClassTable(
    (*_CITYSCAPES, *(Row("void", value) for value in _UNSCORED)), "the Cityscapes table"
)
CITYSCAPES_TRAIN_IDS = ClassTable(
    (*(Row(row.name, index, row.color) for index, row in enumerate(_CITYSCAPES)), Row("void", 255)),
    "the Cityscapes table",
)

_LOVEDA_NAMES = ("void", "background", "building", "road", "water", "barren", "forest", "agriculture")
_LOVEDA = ClassTable(tuple(map(Row, _LOVEDA_NAMES, range(8))), "the LoveDA table", tentative=True)
_PETS = ClassTable(
    (Row("pet", 1), Row("background", 2), Row("border", 3)), "the Oxford-IIIT Pet table", tentative=True
)
BY_FOLDER = {"Urban/masks_png": _LOVEDA, "Rural/masks_png": _LOVEDA, "annotations/trimaps": _PETS}
