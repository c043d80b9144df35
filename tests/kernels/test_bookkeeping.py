import pytest
import torch

pytest.importorskip("triton")

from motet.kernels.cuda.bookkeeping import TritonBookkeeping
from motet.kernels.reference.bookkeeping import OWN, Bookkeeping, Outcome, Progress
from motet.kernels.rows import Rows
from tests.kernels.batches import ints, normal

each_kind = pytest.mark.parametrize("books", [Bookkeeping(), TritonBookkeeping()])


def progress_of(records):
    """A slot's record is its steps, its last row, and a field that must be left alone."""
    return Progress(rows=records[:, 1:-1], steps=records[:, 0])


@each_kind
@pytest.mark.parametrize("paged", [False, True])
def test_a_step_begins_with_each_slots_own_ids_and_its_rows_pages(books, paged):
    progress = progress_of(ints([[0, 10, 11, 12, 9], [0, 20, 21, 22, 9]]))
    table, pages = (ints([[0] * 3] * 2), ints([5, 6, 7])) if paged else (None, None)
    rows = Rows(slots=ints([1, 0, 0]), positions=ints([8, 3, 4]), table=table)
    ids = ints([[1, OWN, OWN], [OWN, -1, 2], [3, 4, 5]])
    found = books.begin(progress, ids, rows, pages, page_size=4)
    assert found.tolist() == [[1, 21, 22], [10, -1, 2], [3, 4, 5]]
    assert not paged or table.tolist() == [[6, 7, 0], [0, 0, 5]]


@each_kind
def test_a_step_ends_by_advancing_its_slots_and_reporting_the_outcome(books, dtype):
    records, hidden = ints([[steps, 0, 0, 0, 9] for steps in (4, 5, 6)]), normal(2, 8, dtype=dtype)
    hidden[1, 0] = torch.nan
    codes = ints([[[7, 0], [0, 8]], [[9, 0], [0, 10]]]).diagonal(dim1=1, dim2=2)
    outcome = Outcome(ints([[1, 2, 3], [4, 5, 6]]), codes, ints([1, 0]) > 0, ints([1, 1]) > 0)
    found = books.end(progress_of(records), ints([2, 0]), outcome, hidden[:, 0])
    assert found.tolist() == [[1, 2, 3, 7, 8, 1, 1, 0], [4, 5, 6, 9, 10, 0, 1, 1]]
    assert records.tolist() == [[5, 4, 5, 6, 9], [5, 0, 0, 0, 9], [7, 1, 2, 3, 9]]
