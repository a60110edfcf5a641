"""The texts of Debian's `fortunes` package, which need not be installed."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from harness import CannotRun

FOLDER = Path("usr/share/games/fortunes")
# Named, since other packages install into the same folder.
TOPICS = ["art", "computers", "cookie", "definitions", "people", "politics", "science", "work"]


def read_fortunes():
    if all((Path("/") / FOLDER / topic).is_file() for topic in TOPICS):
        return _read(Path("/") / FOLDER)
    missing = f"Debian's fortunes package is not in /{FOLDER}"
    if not (shutil.which("apt-get") and shutil.which("dpkg-deb")):
        raise CannotRun(f"{missing}, and there is no apt-get to fetch it: unpack it there")
    with tempfile.TemporaryDirectory() as folder:
        options = {"cwd": folder, "check": True, "capture_output": True, "text": True}
        try:
            subprocess.run(["apt-get", "download", "fortunes"], **options)
            subprocess.run(["dpkg-deb", "--extract", *Path(folder).glob("*.deb"), "."], **options)
        except subprocess.CalledProcessError as error:
            raise CannotRun(
                f"{missing}, and {error.cmd[0]} failed ({error.stderr.strip()}): run "
                "`apt-get update`, or install the package"
            ) from error
        return _read(folder / FOLDER)


def _read(folder):
    files = ((folder / topic).read_text("utf-8", errors="replace") for topic in TOPICS)
    return [text.strip() for file in files for text in file.split("\n%\n") if text.strip()]
