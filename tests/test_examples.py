"""The scripts in docs/examples run, and equal one process."""

import difflib
import io
import re
import runpy
import shlex
import subprocess
import sys
from contextlib import redirect_stdout

import pytest
from manual import ROOT

from shardwise.testing import run

EXAMPLES = ROOT / "docs/examples"
ON_TWO_RANKS = [
    "with_layers",
    "with_moe",
    "host_mesh",
    "ddp_moe",
    "mixtral_experts",
    "fsdp_checkpoint",
]
SCRIPTS = ["plain_transformer", *ON_TWO_RANKS, "trainer_packing", "test_my_layer"]
MODULES = {"python": [], "torchrun": ["-m", "torch.distributed.run"], "pytest": ["-m", "pytest"]}


def source(name):
    return (EXAMPLES / f"{name}.py").read_text()


def command(name):
    return re.search(r"Run it with `(.*?)`", source(name))[1]


def printed(name):
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(io.StringIO()) as output:
        patch.syspath_prepend(EXAMPLES)
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    return output.getvalue()


def differences(output):
    return [float(found) for found in re.findall(r"difference from [a-z ]+: (\S+e[-+]\d+)", output)]


def test_the_plain_transformer_runs_without_shardwise():
    assert "shardwise" not in source("plain_transformer").lower()
    assert printed("plain_transformer").startswith("loss: ")


@pytest.mark.parametrize("name", ON_TWO_RANKS)
def test_two_ranks_equal_one_process(name):
    for output in run(printed, 2, name):
        [difference] = differences(output)
        assert difference < 1e-9


def test_the_trainer_learns_from_packed_rows_as_from_padded_ones():
    output = printed("trainer_packing")
    [difference] = differences(output)
    assert difference < 1e-9
    before, after = re.search(r"loss: (\S+) -> (\S+),", output).groups()
    assert float(after) < float(before) / 2


def test_the_tests_of_a_users_layer_pass():
    example = runpy.run_path(str(EXAMPLES / "test_my_layer.py"))
    test = example["test_my_layer_equals_one_process"]
    [parametrize] = test.pytestmark
    for layout in parametrize.args[1]:
        test(layout)
    example["test_a_missing_sum_is_caught"]()


def test_the_moe_takes_at_most_ten_changed_lines():
    def program(name):
        """All between the docstring and the main block, imports too."""
        code = source(name).split('"""', 2)[2].split('\nif __name__ == "__main__":')[0]
        return [line for line in code.splitlines() if line]

    matcher = difflib.SequenceMatcher(None, program("plain_transformer"), program("with_moe"))
    edits = [edit for edit in matcher.get_opcodes() if edit[0] != "equal"]
    assert 0 < sum(max(i2 - i1, j2 - j1) for _, i1, i2, j1, j2 in edits) <= 10


def test_the_page_lists_every_script_with_its_command():
    page = (ROOT / "docs/examples.md").read_text()
    listed = dict(re.findall(r"\(examples/(\w+)\.py\).*`(.*)` \|", page))
    assert set(listed) == {path.stem for path in EXAMPLES.glob("*.py")}
    for name in SCRIPTS:
        assert listed[name] == command(name)


@pytest.mark.soak
@pytest.mark.parametrize("name", SCRIPTS)
def test_the_documented_command_works(name):
    program, *arguments = shlex.split(command(name))
    line = [sys.executable, *MODULES[program], *arguments]
    result = subprocess.run(line, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    if name in ON_TWO_RANKS:
        assert len(differences(result.stdout)) == 2
