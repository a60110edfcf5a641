"""One term of a loss."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Term:
    """A sum over tokens, and how many they were. Unlike means, these add up over ranks and
    micro-batches, so that a step's loss does not depend on how the step is split."""

    sum: Tensor
    count: Tensor

    @property
    def mean(self) -> Tensor:
        """The sum over the count, and zero if there were no tokens."""
        return self.sum / self.count.clamp(min=1)

    def detach(self) -> "Term":
        """The same term outside the autograd graph."""
        return Term(self.sum.detach(), self.count)

    def __add__(self, other: "Term") -> "Term":
        return Term(self.sum + other.sum, self.count + other.count)
