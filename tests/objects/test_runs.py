import numpy as np
import pytest
from scipy import ndimage

from segcli.objects.runs import connected_parts


@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (40, 1), (2, 2), (61, 47)])
@pytest.mark.parametrize("shares", [(1, 0), (0, 1), (0.58, 0.42), (0.1, 0.45, 0, 0.45), (0.25,) * 4])
def test_connected_parts_are_those_of_scipy_in_its_order(shape, shares):
    labels = np.random.default_rng(0).choice(len(shares), shape, p=shares).astype(np.uint8)
    expected, owners = np.zeros(shape, int), []
    for label in range(1, len(shares)):
        parts, count = ndimage.label(labels == label, np.ones((3, 3)))
        expected += (parts + len(owners)) * (parts > 0)
        owners += [label] * count
    numbers, found = connected_parts(labels)
    assert np.array_equal(numbers, expected) and found.tolist() == owners
