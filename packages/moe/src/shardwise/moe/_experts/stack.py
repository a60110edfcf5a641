"""The tensors that a call of some experts reads."""

from typing import NamedTuple

from torch import Tensor

from shardwise.state import Factors

_ALIGNMENT = 256  # bytes: a BLAS chooses its kernel by that of its operands


class Stack(NamedTuple):
    """Consecutive experts' tensors, each `[experts, ...]`. Those of `down` come last."""

    weights: list[Tensor]
    biases: list[Tensor]
    terms: list[Factors | None]  # the low-rank one of each weight
    first: int  # the first expert's global number

    def singles(self) -> list["Stack"]:
        """A stack for each expert, whose place in this one shows in no address."""
        weights, biases = ([_singles(x) for x in xs] for xs in (self.weights, self.biases))
        terms = [x and (_singles(x.A), _singles(x.B), x.scale) for x in self.terms]
        return [
            Stack(
                [x[e] for x in weights],
                [x[e] for x in biases],
                [Factors(x[0][e], x[1][e], x[2]) if x else None for x in terms],
                self.first + e,
            )
            for e in range(len(self.weights[0]))
        ]


def _singles(stacked: Tensor) -> list[Tensor]:
    return [x.clone() if x.nbytes % _ALIGNMENT else x for x in stacked.split(1)]
