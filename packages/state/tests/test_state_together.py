"""An error on one rank reaches all."""

import threading

import pytest

from shardwise.state import Grid, Layout, gather_results, together
from shardwise.testing import run


def test_all_ranks_raise_the_error_of_one_and_can_go_on():
    def attempt():
        grid = Grid(Layout(dp=2))

        def fail():
            if grid.data_rank:
                raise KeyError("lost")

        with pytest.raises(KeyError, match="lost") as caught, together(grid):
            fail()
        with pytest.raises(KeyError, match="lost"):
            gather_results(fail, grid)
        return getattr(caught.value, "__notes__", []), gather_results(lambda: grid.data_rank, grid)

    assert run(attempt, 2) == [(["This happened on rank 1."], [0, 1]), ([], [0, 1])]


def test_an_error_that_cannot_be_pickled_arrives_as_its_text():
    def attempt():
        grid = Grid(Layout(dp=2))
        try:
            with together(grid):
                if grid.data_rank:
                    raise OSError("held", threading.Lock())
        except Exception as error:
            return type(error), "held" in str(error)

    assert run(attempt, 2) == [(RuntimeError, True), (OSError, True)]
