import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skerry.common.errors import MalformedError, SkerryError
from skerry.common.tensors.layout import Layout, Piece, TensorSpec, split
from skerry.learner.core.rows import RowOrder


@given(st.lists(st.integers(1, 10**6), min_size=1, max_size=30), st.integers(1, 40))
def test_a_split_covers_everything_in_near_equal_parts(sizes, fragments):
    layout = split([TensorSpec(f"t{i}", (size,)) for i, size in enumerate(sizes)], fragments)
    layout.check()
    assert len(layout.sizes) == min(fragments, sum(layout.sizes) // 64)
    assert max(layout.sizes) <= 1.3 * sum(layout.sizes) / len(layout.sizes) + 64
    assert all(piece.start % 64 == 0 for pieces in layout.fragments for piece in pieces)


def test_equal_tensors_stay_whole():
    layout = split([TensorSpec(f"t{i}", (100, 7)) for i in range(101)], 4)
    assert sum(map(len, layout.fragments)) == 101


@pytest.mark.parametrize(
    "pieces",
    [[(0, 0, 64)], [(0, 0, 128), (0, 64, 128)], [(0, 0, 192)], [(1, 0, 128)], [(-1, 0, 128)], []],
)
def test_a_layout_that_does_not_cover_its_tensors_is_refused(pieces):
    with pytest.raises(MalformedError):
        Layout((TensorSpec("w", (128,)),), (tuple(Piece(*it) for it in pieces),)).check()


def test_a_mismatch_names_the_tensor():
    tensors = [TensorSpec("a", (2, 3)), TensorSpec("b", (4,))]
    layout = split(tensors, 1)
    layout.require_same_tensors(tensors[::-1])
    with pytest.raises(SkerryError, match="the run trains b, and this learner does not"):
        layout.require_same_tensors(tensors[:1])
    with pytest.raises(SkerryError, match=r"a is \[3, 2\] here and \[2, 3\] in the run"):
        layout.require_same_tensors([dataclasses.replace(tensors[0], shape=(3, 2)), tensors[1]])


@given(st.integers(1, 300), st.integers(0, 5))
def test_each_epoch_holds_each_row_once(rows, seed):
    order = RowOrder(rows, seed).indexes(((0, 2 * rows),))
    assert sorted(order[:rows]) == sorted(order[rows:]) == list(range(rows))
    assert rows < 20 or order[:rows] != order[rows:]


def test_the_order_that_stored_ledgers_refer_to_is_fixed():
    assert RowOrder(1000, 0).indexes(((0, 3), (1000, 1002))) == [635, 475, 170, 902, 544]
