"""Every task of the repository. `nox` runs the checks; `nox -l` lists the rest."""

import hashlib
import os
import shutil
import sys
from pathlib import Path

import nox

ROOT = Path(__file__).parent
PACKAGES = sorted(path.parent.name for path in ROOT.glob("packages/*/pyproject.toml"))
SHARDWISE = [f"--editable=packages/{name}" for name in PACKAGES]
EXTRAS = ["transformers", "jinja2", "pyarrow", "tensorboard"]
TEST_TOOLS = ["pytest", "pytest-timeout", "pytest-xdist", *EXTRAS, "accelerate", "datasets"]
SUITES = [nox.param(name, id=name) for name in [*PACKAGES, "repository"]]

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
    session.env["PATH"] = os.pathsep.join([str(scripts), os.environ["PATH"]])

    inputs = sorted([*ROOT.glob("constraints*.txt"), *ROOT.glob("packages/*/pyproject.toml")])
    recipe = "\n".join([str(ROOT), *requirements, *(path.read_text() for path in inputs)])
    done = folder / f"installed-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}"
    if not done.exists():
        pins = "constraints-oldest.txt" if environment == "oldest" else "constraints.txt"
        session.run(python, "-m", "pip", "install", "-c", pins, *requirements, silent=True)
        done.touch()
    return python


@nox.session
def lint(session: nox.Session) -> None:
    """Check all code, tests too, with ruff."""
    python = install(session, "ruff")
    session.run(python, "-m", "ruff", "check")
    session.run(python, "-m", "ruff", "format", "--check")


@nox.session
def types(session: nox.Session) -> None:
    """Check the source with mypy in strict mode."""
    install(session, *SHARDWISE)
    session.run(install(session, "mypy", "types-tqdm", *EXTRAS), "-m", "mypy")


@nox.session
def imports(session: nox.Session) -> None:
    """Hold the packages to the import table in .importlinter."""
    install(session, *SHARDWISE)
    scripts = Path(install(session, "import-linter")).parent
    session.run(str(scripts / "lint-imports"))


def pytest(session: nox.Session, *arguments: str, environment: str = "dev") -> None:
    """Run pytest with the session's own arguments last."""
    install(session, *SHARDWISE, environment=environment)
    python = install(session, *TEST_TOOLS, environment=environment)
    session.run(python, "-m", "pytest", "-q", *arguments, *session.posargs)


def suite(session: nox.Session, package: str, environment: str) -> None:
    folder = "tests" if package == "repository" else f"packages/{package}/tests"
    pytest(session, folder, "--numprocesses=2", "--dist=worksteal", environment=environment)


@nox.session
@nox.parametrize("package", SUITES)
def tests(session: nox.Session, package: str) -> None:
    """Run one package's tests, or those that cross packages. Arguments go to pytest."""
    suite(session, package, "dev")


@nox.session
@nox.parametrize("package", SUITES)
def oldest(session: nox.Session, package: str) -> None:
    """Run the same tests on the oldest supported torch."""
    suite(session, package, "oldest")


@nox.session
def soak(session: nox.Session) -> None:
    """Run the long tests, marked `soak`, that `tests` leaves out. Arguments go to pytest."""
    pytest(session, "-m", "soak", "--timeout=3600")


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
    for name in PACKAGES:
        # Each wheel is made from its sdist, which shows that to be complete.
        command = [python, "-m", "build", "--no-isolation", "--outdir=dist", f"packages/{name}"]
        session.run(*command, silent=True)


@nox.session(requires=["build"])
def installs(session: nox.Session) -> None:
    """Install each package alone outside the checkout, from wheels and from git, and use it."""
    pytest(session, "-m", "installs", "--timeout=1800", "tests/test_installs.py")


@nox.session
def demo(session: nox.Session) -> None:
    """Train a small MoE on two ranks, resume on another layout, and compare with one process."""
    session.run(install(session, *SHARDWISE), "docs/examples/demo.py", *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """Time Shardwise beside its peers. Arguments are rows and flags: see `-- --help`."""
    install(session, *SHARDWISE, environment="bench")
    peers = ["transformers", "megatron-core", "deepspeed", "lightbinpack"]
    python = install(session, *peers, environment="bench")
    session.run(python, "tests/benchmarks/run.py", *session.posargs)
