"""Every task of the repository. `nox` runs the checks; `nox -l` lists the rest."""

import hashlib
import os
import shutil
import sys
import tomllib
from pathlib import Path

import nox

ROOT = Path(__file__).parent
PROJECTS = {
    path.parent.name: tomllib.loads(path.read_text())["project"]
    for path in sorted(ROOT.glob("packages/*/pyproject.toml"))
}
PINS = {"oldest": "constraints-oldest.txt", "newest": "constraints-newest.txt"}
TEST_TOOLS = ["pytest", "pytest-timeout", "pytest-xdist", "datasets"]
TEST_TOOLS += ["accelerate", "lightning-fabric", "peft", "trl"]  # other people's loops
TEST_TOOLS += ["moto[s3]", "flask", "flask-cors"]  # an S3 server
RELEASE_TOOLS = ["build", "hatchling", "readme-renderer[md]"]
TEST_TOOLS += RELEASE_TOOLS
each_package = nox.parametrize("package", [nox.param(name, id=name) for name in PROJECTS])
# `soak` has one more part, "rest", which is all that these leave out.
SOAK_PARTS = {name: [f"packages/{name}"] for name in PROJECTS} | {
    "curves": ["tests/test_curves.py"],
    "exact": ["tests/test_same_bits.py"],
    "kills": ["tests/test_kills.py"],
    "s3": ["tests/test_s3.py"],
    "chaos": ["tests/test_chaos.py"],
    "cluster": ["tests/test_slurm.py", "tests/test_two_nodes.py"],
    "gpu": ["tests/test_gpu.py", "tests/test_gpu_exact.py", "tests/test_gpu_command.py"],
}

nox.needs_version = ">=2025.2.9"
nox.options.sessions = ["lint", "types", "imports", "tests"]
# nox would give each session an environment, and so a torch, of its own: see `install`.
nox.options.default_venv_backend = "none"


def install(session: nox.Session, *requirements: str, environment: str = "dev") -> str:
    """Add `requirements` to an environment that sessions share, and return its Python."""
    folder = ROOT / ".nox" / environment
    scripts = folder / ("Scripts" if os.name == "nt" else "bin")
    python = str(scripts / "python")
    if not scripts.exists():
        session.run(sys.executable, "-m", "venv", str(folder))
        # An older pip looks in the index for a sibling whose path is given with extras.
        session.run(python, "-m", "pip", "install", "pip>=24", silent=True)
    session.env["PATH"] = os.pathsep.join([str(scripts), os.environ["PATH"]])

    inputs = sorted([*ROOT.glob("constraints*.txt"), *ROOT.glob("packages/*/pyproject.toml")])
    recipe = "\n".join([str(ROOT), *requirements, *(path.read_text() for path in inputs)])
    done = folder / f"installed-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}"
    if not done.exists():
        pins = PINS.get(environment, "constraints.txt")
        session.run(python, "-m", "pip", "install", "-c", pins, *requirements, silent=True)
        done.touch()
    return python


def editable(**extras: list[str]) -> list[str]:
    """pip's arguments for every package, with the extras that are given by its name."""
    brackets = {name: f"[{','.join(names)}]" for name, names in extras.items() if names}
    return [f"--editable=packages/{name}{brackets.get(name, '')}" for name in PROJECTS]


def develop(session: nox.Session, *tools: str, environment: str = "dev") -> str:
    """Install every package with all of its extras, and `tools`. Return the Python."""
    extras = {name: list(x.get("optional-dependencies", ())) for name, x in PROJECTS.items()}
    install(session, *editable(**extras), environment=environment)
    # The tests start hundreds of processes, each of which would compile what it imports.
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    return install(session, *tools, environment=environment)


@nox.session
def lint(session: nox.Session) -> None:
    """Check all code, tests too, with ruff."""
    python = install(session, "ruff")
    session.run(python, "-m", "ruff", "check")
    session.run(python, "-m", "ruff", "format", "--check")


@nox.session
def types(session: nox.Session) -> None:
    """Check the source with mypy in strict mode."""
    session.run(develop(session, "mypy", "types-tqdm"), "-m", "mypy")


@nox.session
def imports(session: nox.Session) -> None:
    """Hold the packages to the import table in .importlinter."""
    scripts = Path(develop(session, "import-linter")).parent
    session.run(str(scripts / "lint-imports"))


def pytest(
    session: nox.Session, *arguments: str, environment: str = "dev", may_be_empty: bool = False
) -> None:
    """Run pytest with the session's own arguments last."""
    python = develop(session, *TEST_TOOLS, environment=environment)
    command = [python, "-m", "pytest", "-q", *arguments, *session.posargs]
    session.run(*command, success_codes=[0, 5] if may_be_empty else [0])


@nox.session
def tests(session: nox.Session) -> None:
    """Run the quick tests, on warm ranks. Arguments go to pytest, as in `-- packages/moe`."""
    pytest(session, "--numprocesses=2", "--dist=worksteal")


@nox.session
def oldest(session: nox.Session) -> None:
    """Run the same tests on the oldest supported torch."""
    pytest(session, "--numprocesses=2", "--dist=worksteal", environment="oldest")


@nox.session
def newest(session: nox.Session) -> None:
    """Run the same tests on the newest torch."""
    pytest(session, "--numprocesses=2", "--dist=worksteal", environment="newest")


@nox.session
@nox.parametrize("part", [nox.param(part, id=part) for part in [*SOAK_PARTS, "rest"]])
def soak(session: nox.Session, part: str) -> None:
    """Run a part of the long tests, which fails if it takes an hour. Arguments go to pytest."""
    rest = [f"--ignore={path}" for paths in SOAK_PARTS.values() for path in paths]
    limits = ["--timeout=3600", "--session-timeout=3600"]
    pytest(session, "-m", "soak", *limits, *SOAK_PARTS.get(part, rest), may_be_empty=True)


@nox.session
def mutants(session: nox.Session) -> None:
    """Plant faults in a copy of the source, and see the quick tests catch each."""
    session.run(develop(session, *TEST_TOOLS), "tests/mutants.py", *session.posargs)


@nox.session
def properties(session: nox.Session) -> None:
    """Run the property tests on four times as many cases. Arguments go to pytest."""
    session.env["HYPOTHESIS_PROFILE"] = "long"
    pytest(session, "-m", "hypothesis and not soak", "--timeout=3600")


@nox.session
def build(session: nox.Session) -> None:
    """Make a wheel and an sdist of each package in dist/."""
    python = install(session, "build", "hatchling")
    shutil.rmtree(ROOT / "dist", ignore_errors=True)
    for name in PROJECTS:
        # Each wheel is made from its sdist, which shows that to be complete.
        command = [python, "-m", "build", "--no-isolation", "--outdir=dist", f"packages/{name}"]
        session.run(*command, silent=True)


@nox.session(requires=["build"])
def installs(session: nox.Session) -> None:
    """Install each package alone outside the checkout, from wheels and from git, and use it."""
    pytest(session, "-m", "installs", "--timeout=1800", "tests/test_installs.py")


@nox.session
@each_package
def release(session: nox.Session, package: str) -> None:
    """Build and check a package's release in dist/PACKAGE/. Give the repository's web address."""
    python = install(session, *RELEASE_TOOLS, "twine")
    session.run(python, "tests/releasing/release.py", package, *session.posargs)
    session.run(python, "-m", "twine", "check", "--strict", f"dist/{package}/*")


@nox.session
@each_package
def lowest(session: nox.Session, package: str) -> None:
    """Test a package beside its siblings' lowest allowed versions. Arguments go to pytest."""
    python = develop(session, *TEST_TOOLS)
    session.run(python, "tests/releasing/ranges.py", "lowest", package, *session.posargs)


@nox.session
@each_package
def dependents(session: nox.Session, package: str) -> None:
    """Test the released siblings that admit a package's version. Arguments go to pytest."""
    python = develop(session, *TEST_TOOLS)
    session.run(python, "tests/releasing/ranges.py", "dependents", package, *session.posargs)


@nox.session
def demo(session: nox.Session) -> None:
    """Train a small MoE on two ranks, resume on another layout, and compare with one process."""
    python = install(session, *editable(train=["pictures"]))
    session.run(python, "docs/examples/demo.py", *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """Time Shardwise beside its peers. Arguments are rows and flags: see `-- --help`."""
    install(session, *editable(train=["hf"]), environment="bench")
    peers = ["megatron-core", "deepspeed", "lightbinpack", "peft", "trl"]
    python = install(session, *peers, environment="bench")
    session.run(python, "tests/benchmarks/run.py", *session.posargs)
