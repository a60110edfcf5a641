import doctest
import re
from pathlib import Path

import pytest
import torch

from shardwise import packing


def test_the_readme_examples_run():
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", readme, flags=re.DOTALL)
    assert examples
    exec("\n".join(examples), {})


@pytest.mark.parametrize("name", ["Documents", "PackedBatch", "plan_rows"])
def test_the_docstring_examples_hold(name):
    names = {**vars(packing), "torch": torch}
    runner = doctest.DocTestRunner()
    for example in doctest.DocTestFinder().find(names[name], globs=names):
        runner.run(example)
    assert runner.tries
    assert not runner.failures
