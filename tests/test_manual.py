"""The code in each package's README runs."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from shardwise.testing import run

PACKAGES = Path(__file__).parents[1] / "packages"


def examples(package):
    """The blocks marked `python`, as one program. Fragments are marked `py`."""
    text = (PACKAGES / package / "README.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", text, flags=re.DOTALL)
    assert blocks
    return "\n".join(blocks)


def printed(program, **environment):
    lines = []
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        exec(program, {"print": lambda *values: lines.append(values), "__name__": "example"})
    return lines


@pytest.mark.parametrize("package", ["checkpoint", "gpt", "packing"])
def test_the_examples_run(package, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert printed(examples(package))


@pytest.mark.parametrize("package", ["testing", "train"])
def test_the_examples_that_start_ranks_run_as_scripts(package, tmp_path):
    (tmp_path / "example.py").write_text(examples(package))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "example.py"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("package", "environment"),
    [
        ("state", {"WORLD_SIZE": "4"}),
        ("pipeline", {"LAYOUT": "pp=4"}),
        ("moe", {"LAYOUT": "dp=2,tp=2,ep=4"}),
        ("layers", {"LAYOUT": "dp=2,tp=2,sp"}),
    ],
)
def test_the_examples_print_the_same_on_four_ranks(package, environment):
    program = examples(package)
    [[expected]] = printed(program)
    for [[found]] in run(lambda: printed(program, **environment), 4):
        assert float(found) == pytest.approx(float(expected), rel=1e-5)


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_the_fine_tuning_example_lowers_its_held_out_loss():
    script = PACKAGES.parent / "docs/examples/fine_tune.py"
    result = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "The return statement" in result.stdout
