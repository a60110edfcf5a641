"""The code in the manual runs, and its links lead somewhere."""

import os
import re
import subprocess
import sys

import pytest
from manual import PAGES, ROOT, code_of

from shardwise.testing import run

# Their examples start ranks. The other pages' examples run once, in this process.
SCRIPTS = ["packages/testing/README.md", "packages/train/README.md"]
ON_FOUR_RANKS = {
    "README.md": {"LAYOUT": "fsdp=2,tp=2,ep=4"},
    "docs/promise.md": {"LAYOUT": "dp=2,cp=2,ep=2"},
    "docs/exact.md": {"LAYOUT": "dp=2,fsdp=2,ep=4"},
    "packages/state/README.md": {"WORLD_SIZE": "4"},
    "packages/pipeline/README.md": {"LAYOUT": "pp=4"},
    "packages/moe/README.md": {"LAYOUT": "dp=2,tp=2,ep=4"},
    "packages/optim/README.md": {"WORLD_SIZE": "4"},
    "packages/layers/README.md": {"LAYOUT": "dp=2,tp=2,sp"},
}
WITH_CODE = [str(page.relative_to(ROOT)) for page in PAGES if code_of(page)]


def printed(program, **environment):
    lines = []
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        exec(program, {"print": lambda *values: lines.append(values), "__name__": "example"})
    return lines


def numbers(lines):
    return [float(value) for line in lines for value in line]


@pytest.mark.filterwarnings("ignore:torch.distributed is .*single process")
@pytest.mark.parametrize("page", [p for p in WITH_CODE if p not in (*SCRIPTS, *ON_FOUR_RANKS)])
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert printed(code_of(ROOT / page))


@pytest.mark.parametrize("page", SCRIPTS)
def test_the_examples_that_start_ranks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code_of(ROOT / page), {"__name__": "__main__"})


@pytest.mark.soak
@pytest.mark.parametrize("page", SCRIPTS)
def test_the_examples_that_start_ranks_run_as_scripts(page, tmp_path):
    (tmp_path / "example.py").write_text(code_of(ROOT / page))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "example.py"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", ON_FOUR_RANKS)
def test_the_examples_print_the_same_on_four_ranks(page):
    program, environment = code_of(ROOT / page), ON_FOUR_RANKS[page]
    expected = numbers(printed(program))
    assert expected
    for lines in run(lambda: printed(program, **environment), 4):
        assert numbers(lines) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_page_has_no_code_that_is_not_run_and_no_broken_link(page):
    text = page.read_text()
    assert "```py\n" not in text
    prose = re.sub(r"```.*?```|`.*?`", "", text, flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), flags=re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_the_fine_tuning_example_lowers_its_held_out_loss():
    script = ROOT / "docs/examples/fine_tune.py"
    result = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "The return statement" in result.stdout
