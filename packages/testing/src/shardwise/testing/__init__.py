"""Run code on many ranks and compare it with one."""

from shardwise.testing._compare import assert_same_as_one_process
from shardwise.testing._pool import RankError, run, shut_down
from shardwise.testing._strategies import all_layouts, layouts

__all__ = ["RankError", "all_layouts", "assert_same_as_one_process", "layouts", "run", "shut_down"]
