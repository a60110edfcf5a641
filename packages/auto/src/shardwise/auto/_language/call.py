"""One call of a parallelized model: full rows in, and the loss or logits of full rows out."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise.auto._experts import balance_loss, balance_weight
from shardwise.auto._language.head import Head
from shardwise.auto._language.structure import decoder_of
from shardwise.auto._tensor.dropout import Masks
from shardwise.layers import LMHead
from shardwise.packing import ROW_FIELDS, Documents, to_device
from shardwise.packing.hf import packed_call
from shardwise.state import Grid, Term, collectives, shared_seed, token_keys
from shardwise.state.step import declare_loss, is_exact

Objective = Callable[[LMHead, Tensor, Term | None], Any]
_Inputs = dict[str, Any]

_IGNORED = -100
_LABELS = ("labels", "shift_labels")
_TEXT = ("inputs_embeds", "attention_mask", *ROW_FIELDS)
_CHECKED_CALLS = 8  # the first, in which a row's ranks wait to compare their inputs
_CACHES = ("cache", "past_key_values", "cache_params")


class ParallelForward:
    """Stands in for the model's `forward`, whose signature `inspect` still finds.

    Args:
        head: None if the model must compute its loss itself, from logits.
        drops: whether it has dropout, which needs keys.
    """

    def __init__(
        self, model: Any, grid: Grid, head: Head | None, masks: Masks, drops: bool
    ) -> None:
        self.__wrapped__ = model.forward
        self._model, self._grid, self._head = model, grid, head
        self._masks, self._drops = masks, drops
        self._calls = 0
        self._routed: list[Tensor] | None = None  # None outside a call
        decoder_of(model)[1].register_forward_pre_hook(self._before_decoder)
        decoder_of(model)[1].register_forward_hook(self._after_decoder)

    def __call__(
        self,
        *args: Any,
        token_keys: Tensor | None = None,
        objective: Objective | None = None,
        **kwargs: Any,
    ) -> Any:
        self._check(kwargs)
        as_tuple = kwargs.pop("return_dict", None) is False or not self._model.config.return_dict
        with self._rows(args, kwargs) as (inputs, documents, length):
            self._check_same_rows(inputs, documents)
            self._masks.keys = self._keys(token_keys, documents)
            self._routed = []
            try:
                output = self._run(inputs | {"return_dict": True}, documents, length, objective)
            finally:
                self._routed = None
        return output.to_tuple() if as_tuple and not objective else output

    def _run(
        self, inputs: _Inputs, documents: Documents, length: int, objective: Objective | None
    ) -> Any:
        targets, items = _targets(inputs), inputs.pop("num_items_in_batch", None)
        kept = inputs.pop("logits_to_keep", 0) if self._grid.layout.token_shards > 1 else 0
        if self._head and (objective or targets is not None):
            for name in (*_LABELS, "logits_to_keep"):
                inputs.pop(name, None)
            with self._head.holding() as held:
                output = self.__wrapped__(**self._local(inputs, documents))
            [hidden], head, logits = held, self._head.shaped_like(output.logits), None
            if objective:
                return objective(head, hidden, self._balance(documents))
            total = head(hidden, targets, reduction="sum")
        elif objective:
            raise ValueError(
                f"{type(self._model).__name__} has a head or a loss of its own kind, and so takes "
                "no objective. Call it with labels."
            )
        else:
            output = self.__wrapped__(**self._local(inputs, documents))
            logits, total = output.logits, None
            if length < documents.segment_ids.shape[1]:
                logits = logits[:, :length]
            logits = logits[:, slice(-kept, None) if isinstance(kept, int) else kept]

        fields, balance = {**output, "logits": logits}, self._balance(documents)
        if self._routed:
            fields["router_logits"] = tuple(self._routed)
        if balance:
            fields["aux_loss"] = balance.mean
        if targets is not None:
            count = to_device((targets != _IGNORED).sum(), self._grid.device)
            total = output.loss.where(count > 0, 0) * count if total is None else total
            fields["loss"] = self._loss(Term(total, count, self._grid), balance, items)
        return type(output)(**fields)

    def _loss(self, term: Term, balance: Term | None, items: Tensor | int | None) -> Tensor:
        """The mean over this rank's targets, or its share of that over the step's `items`."""
        grid, weight = self._grid, balance_weight(self._model) if balance else 0.0
        if items is None:
            return term.mean + weight * balance.mean if balance else term.mean
        total, items = term.sum, to_device(torch.as_tensor(items), grid.device)
        if balance:
            # It counts for as much of the step as this call's targets do.
            counts = torch.stack([term.count, balance.count])
            targets, tokens = collectives.reduce(counts, grid.group("data"))
            total = total + weight * balance.sum * targets / tokens.clamp(min=1)
        return declare_loss(total, grid, "sum", term.count) / items

    def _balance(self, documents: Documents) -> Term | None:
        term = balance_loss(self._model, self._routed or (), documents.segment_ids, self._grid)
        if term and is_exact(self._model):
            raise ValueError(
                "transformers' balance loss pools the rows that the data ranks run together, so it "
                "can't be exact: set output_router_logits=False."
            )
        return term

    def _check(self, inputs: _Inputs) -> None:
        name, layout = type(self._model).__name__, self._grid.layout
        if any(inputs.get(cache) is not None for cache in _CACHES):
            raise ValueError(
                f"A parallelized {name} keeps no cache. Generate with use_cache=False, or from a "
                "copy that save_pretrained has written."
            )
        for keyword, x in inputs.items():
            if (
                isinstance(x, Tensor)
                and x.is_floating_point()
                and x.ndim > 1
                and keyword not in _TEXT
            ):
                raise ValueError(f"A parallelized {name} takes text alone, and no {keyword}.")
        if inputs.get("ignore_index", _IGNORED) != _IGNORED:
            raise ValueError(f"A parallelized {name} takes no ignore_index: use labels of -100.")
        asked = inputs.get("output_hidden_states", self._model.config.output_hidden_states)
        if asked and layout.token_shards > 1:
            raise ValueError(
                f"Under {layout} a rank has the hidden states of its own tokens only: leave out "
                "output_hidden_states, and pass an objective to get the last of them."
            )

    def _check_same_rows(self, inputs: _Inputs, documents: Documents) -> None:
        grid, self._calls = self._grid, self._calls + 1
        if self._calls > _CHECKED_CALLS or grid.size("row") == 1:
            return
        rows = [documents.segment_ids, *(inputs.get(name) for name in ("input_ids", *_LABELS))]
        digest = zlib.crc32(repr([x.tolist() for x in rows if x is not None]).encode())
        digests = collectives.gather(torch.tensor([digest], device=grid.device), grid.group("row"))
        if (digests != digest).any():
            raise ValueError(
                f"Under {grid.layout}, the tp and cp ranks share their rows, but were given "
                "different ones. Deal rows by grid.data_rank and grid.data_size: Trainer and "
                "DistributedSampler deal them to every rank."
            )

    @contextmanager
    def _rows(
        self, args: tuple[Any, ...], kwargs: _Inputs
    ) -> Iterator[tuple[_Inputs, Documents, int]]:
        """The call's keywords and documents, padded as the layout needs, and its own length."""
        with packed_call(self._model, *args, **kwargs) as (inputs, documents):
            batch, length = documents.segment_ids.shape
            if not (extra := -length % self._grid.layout.length_multiple):
                yield inputs, documents, length
                return
        inputs |= {"attention_mask": None, "segment_ids": documents.segment_ids}
        for name, x in inputs.items():
            if _is_rows(x, batch, length):
                sides = (*[0, 0] * (x.ndim - 2), 0, extra)
                inputs[name] = F.pad(x, sides, value=_IGNORED if name in _LABELS else 0)
        with packed_call(self._model, **inputs) as (inputs, documents):
            yield inputs, documents, length

    def _local(self, inputs: _Inputs, documents: Documents) -> _Inputs:
        """On the device, and with this cp rank's tokens. Masks and labels cover full rows."""
        grid, (batch, length) = self._grid, documents.segment_ids.shape

        def local(name: str, x: Any) -> Any:
            if _is_rows(x, batch, length) and name not in ("attention_mask", *_LABELS):
                x = grid.split_tokens(x.expand(batch, *x.shape[1:]), sp=False)
            elif grid.size("cp") > 1 and isinstance(x, Tensor) and x.ndim > 2:
                raise ValueError(f"cp can't shard {name} of the shape {list(x.shape)} by token.")
            return to_device(x, grid.device) if isinstance(x, Tensor) else x

        return {name: local(name, x) for name, x in inputs.items()}

    def _keys(self, given: Tensor | None, documents: Documents) -> Tensor | None:
        grid, (batch, length) = self._grid, documents.segment_ids.shape
        if not (self._drops and self._model.training):
            return None
        if given is not None:
            return F.pad(given, (0, length - given.shape[1]))
        rows = range(grid.data_rank * batch, (grid.data_rank + 1) * batch)
        return token_keys(shared_seed(grid, "world"), 0, rows, length)

    def _before_decoder(self, decoder: Any, args: object) -> None:
        if self._routed is None and self._grid.layout.token_shards > 1:
            raise ValueError(
                f"Under {self._grid.layout}, call the {type(self._model).__name__} and not its "
                f"{type(decoder).__name__}: it shards the rows. For hidden states, pass objective=."
            )

    def _after_decoder(self, decoder: Any, args: object, output: Any) -> None:
        if self._routed is None or decoder is self._model:
            return
        # The model would take its balance loss from this rank's tokens alone.
        if routed := getattr(output, "router_logits", None):
            self._routed += routed
            output.router_logits = None
        # Backward may recompute this call's blocks after a later call has changed the keys.
        if self._masks.keys is not None and output[0].requires_grad:
            output[0].register_hook(partial(_restore, self._masks, self._masks.keys))


def _restore(masks: Masks, keys: Tensor, grad: Tensor) -> None:
    masks.keys = keys


def _is_rows(x: object, batch: int, length: int) -> bool:
    return isinstance(x, Tensor) and x.shape[:2] in ((batch, length), (1, length))


def _targets(inputs: _Inputs) -> Tensor | None:
    if (shifted := inputs.get("shift_labels")) is not None or inputs.get("labels") is None:
        return shifted
    return F.pad(inputs["labels"], (-1, 1), value=_IGNORED)
