import pytest

from autoscaler.managers.nomad.output import unread


@pytest.mark.parametrize(
    ("sizes", "cursor", "most", "pieces"),
    [
        ({}, "", 100, []),
        ({0: 10}, "", 100, [(0, 0, 10)]),
        ({0: 10}, "0:10", 100, []),
        ({0: 10, 1: 10, 2: 3}, "1:4", 100, [(1, 4, 10), (2, 0, 3)]),
        ({9: 10, 10: 3}, "2:4", 100, [(9, 0, 10), (10, 0, 3)]),
        ({0: 10, 1: 10, 2: 3}, "", 5, [(1, 8, 10), (2, 0, 3)]),
    ],
)
def test_reading_follows_rotation(sizes, cursor, most, pieces):
    assert unread(sizes, cursor, most) == pieces
