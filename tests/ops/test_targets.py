from fractions import Fraction

import pytest
import torch

from segcli import ops

WORKED = [
    (10, 1, range(1, 9)),
    (9, 1, range(1, 9)),
    (16, Fraction(1, 4), [0, 4, 8, 12]),
    (15, Fraction(1, 4), [1, 5, 9, 13]),
    (20, 0.25, [4, 8, 12, 16]),
    (10, 0.25, [3, 7]),
    (45, 0.5, range(0, 45, 2)),
    (4, 2, [0, 0, 1, 1, 2, 2, 3, 3]),
    (3000, 1 / 3, range(0, 3000, 3)),
    (49, 1 / 49, [0]),  # In floating point, 49 * (1 / 49) is not 1.
]


@pytest.mark.parametrize(("length", "ratio", "positions"), WORKED)
def test_worked_positions_on_each_axis(length, ratio, positions):
    rows = torch.arange(length).view(1, -1, 1).expand(2, -1, 7)
    size = len(positions)
    assert ops.adjust_target(rows, (size, 1), ratio)[1, :, 0].tolist() == list(positions)
    assert ops.adjust_target(rows.mT, (1, size), ratio)[1, 0].tolist() == list(positions)


@pytest.mark.parametrize("size", [(5, 3), (3, 6)])
def test_a_position_outside_the_target_names_both_sizes_and_the_ratio(size):
    target = torch.zeros(1, 12, 14, dtype=torch.int64)
    message = f"{size[0]}×{size[1]} output at ratio 1/3 reaches outside the 12×14 target"
    with pytest.raises(ValueError, match=message):
        ops.adjust_target(target, size, 1 / 3)
    with pytest.raises(ValueError, match=message):
        ops.focal_loss(torch.zeros(1, 2, *size), target, resample_target=1 / 3)
