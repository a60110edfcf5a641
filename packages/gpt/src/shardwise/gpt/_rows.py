"""The whole rows of a call, from whichever form they were given in."""

import inspect
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise.packing import Documents, to_device

IGNORE_INDEX = -100


class Rows:
    """Checked `[batch, seq]` tensors, padded at the end so that cp and sp can split them.

    Integers are kept on the host, so that nothing which reads them waits for the device.

    Args:
        multiple: what the length is padded to a multiple of.
        past: the cached tokens, which segments, positions and keys cover too.

    Attributes:
        length: the new tokens in a row, before padding.
        targets: shifted, and -100 wherever nothing is trained; None if none were given.
    """

    def __init__(
        self,
        multiple: int,
        past: int,
        *,
        input_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        segment_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        targets: Tensor | None = None,
        labels: Tensor | None = None,
        loss_mask: Tensor | None = None,
        key: Tensor | None = None,
    ) -> None:
        input_ids, segment_ids, attention_mask, position_ids = map(
            _on_host, (input_ids, segment_ids, attention_mask, position_ids)
        )
        token_type_ids, targets, labels, loss_mask = map(
            _on_host, (token_type_ids, targets, labels, loss_mask)
        )
        tokens = _either(input_ids=input_ids, inputs_embeds=inputs_embeds)
        if tokens is None or tokens.ndim != (3 if input_ids is None else 2):
            raise ValueError(
                "The model needs input_ids of [batch, seq] or inputs_embeds of [batch, seq, "
                f"d_model], not {tokens if tokens is None else list(tokens.shape)}."
            )
        batch, self.length = tokens.shape[:2]
        self.past, self._padding = past, -self.length % multiple
        new, whole = [batch, self.length], [batch, past + self.length]
        _check(
            new, token_type_ids=token_type_ids, targets=targets, labels=labels, loss_mask=loss_mask
        )
        _check(
            whole,
            segment_ids=segment_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            key=key,
        )

        if attention_mask is not None and (attention_mask != attention_mask.long().abs()).any():
            raise ValueError("attention_mask must be 0/1 or number the documents, not be additive.")
        segments = _either(segment_ids=segment_ids, attention_mask=attention_mask)
        segments = torch.ones(whole, device="cpu") if segments is None else segments
        self.documents = Documents(self._pad(segments.long()))
        self.tokens = self._pad(tokens)
        self.token_type_ids = None if token_type_ids is None else self._pad(token_type_ids)
        self.key = None if key is None else self._pad(key)
        self._position_ids = position_ids
        self.targets = self._targets(
            _either(targets=targets, labels=labels), labels is None, loss_mask
        )

    @cached_property
    def position_ids(self) -> Tensor:
        given = self._position_ids
        return self.documents.position_ids if given is None else self._pad(given)

    def ahead(self, x: Tensor, steps: int, fill: int) -> Tensor:
        """For each of `[batch, seq, ...]`, the value `steps` on in its document, or else `fill`."""
        # A token that is `steps` into its document follows that many of the same.
        inside = (self.documents.position_ids >= steps).view(*x.shape[:2], *[1] * (x.ndim - 2))
        later = x.where(to_device(inside, x.device), fill)[:, steps:]
        return _pad(later, x.shape[1] - later.shape[1], fill)

    def _targets(self, given: Tensor | None, shifted: bool, mask: Tensor | None) -> Tensor | None:
        if given is None:
            if mask is not None:
                raise ValueError("loss_mask needs targets or labels.")
            return None
        if self.past:
            raise ValueError("A call that continues a cache gives logits: it takes no targets.")
        if mask is not None:
            if ((mask != 0) & (mask != 1)).any():
                raise ValueError("loss_mask must hold only 0 and 1; weight token_losses instead.")
            given = given.where(mask != 0, IGNORE_INDEX)
        given = self._pad(given).where(self.documents.segment_ids != 0, IGNORE_INDEX)
        return given if shifted else self.ahead(given, 1, IGNORE_INDEX)

    def _pad(self, x: Tensor) -> Tensor:
        return _pad(x, self._padding, 0)


ROW_NAMES = list(inspect.signature(Rows).parameters)[2:]


def _on_host(x: Tensor | None) -> Tensor | None:
    return x if x is None or x.is_meta else x.cpu()


def _pad(x: Tensor, count: int, fill: int) -> Tensor:
    return F.pad(x, (*[0, 0] * (x.ndim - 2), 0, count), value=fill) if count else x


def _either(**tensors: Tensor | None) -> Tensor | None:
    given = [tensor for tensor in tensors.values() if tensor is not None]
    if len(given) > 1:
        raise ValueError(f"Give {' or '.join(tensors)}, not both.")
    return given[0] if given else None


def _check(shape: list[int], **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and list(tensor.shape) != shape:
            raise ValueError(
                f"{name} has the shape {list(tensor.shape)}, but the rows are {shape}."
            )
