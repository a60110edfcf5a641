"""The `shardwise` command."""

import argparse
from collections.abc import Sequence
from typing import NoReturn

from shardwise.train._cli import (
    evaluate,
    export,
    generate,
    inspect,
    plan,
    replay,
    tokenize,
    train,
    verify,
)
from shardwise.train._errors import RankError, RunError
from shardwise.train._ranks.orphans import exit_with_torchrun
from shardwise.train._terminal import printable, say

_COMMANDS = {
    "tokenize": (tokenize, "Tokenize files into a store that runs share, or go on with that."),
    "inspect": (inspect, "Show the rows that training would get, and the data's lengths."),
    "train": (train, "Train a model, or resume the run in --out with the settings left out."),
    "eval": (evaluate, "Print the loss and perplexity of the model that a run saved."),
    "generate": (generate, "Continue a prompt, or answer a chat, with the model that a run saved."),
    "export": (export, "Write a run's saved model and tokenizer as a Hugging Face folder."),
    "verify": (verify, "Run a few steps on a layout and on one process, and compare the two."),
    "replay": (replay, "Run steps of an exact run again, and name the first whose bits differ."),
    "plan": (plan, "List the layouts that fit a model, best first. It needs no cluster."),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Report a bad flag in one line, like every other mistake."""
        self.exit(2, f"{self.prog}: {printable(message)} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    exit_with_torchrun()  # before torch is imported, which takes seconds
    arguments = vars(_parser().parse_args(argv))
    command = arguments.pop("command")
    try:
        command(**arguments)
    except (RunError, RankError) as error:
        say(f"shardwise: {error}")
        return 1
    except KeyboardInterrupt:
        say("shardwise: interrupted")
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="shardwise", description="Train on any layout, to the same numbers.")
    commands = parser.add_subparsers(title="commands", required=True)
    for name, (module, about) in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=about, description=about))
    return parser
