"""The faults that mutants.py plants. Each runs without an error, and gives wrong results."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Fault:
    """In the source of `package`, the one `right` becomes `wrong`, and the quick `test` fails."""

    name: str
    package: str
    right: str
    wrong: str
    test: str


FAULTS = [
    Fault(
        "sum-over-a-second-axis-missing",
        "state",
        "for axis in later_axes:",
        "for axis in later_axes[1:]:",
        "test_every_layout_equals_plain_loops_with_every_option_on",
    ),
    Fault(
        "gradient-of-a-sum-doubled",
        "state",
        "_paired(x, partial(_sum, group=group), _same)",
        "_paired(x, partial(_sum, group=group), partial(_sum, group=group))",
        "test_each_collective_is_the_backward_of_its_partner",
    ),
    Fault(
        "replicas-counted-in-the-norm",
        "state",
        "(norms**self._order).sum() / repeats",
        "(norms**self._order).sum()",
        "test_the_norm_counts_a_replica_once_and_every_expert",
    ),
    Fault(
        "tied-copies-not-summed",
        "state",
        "for ranks, copies in self._ties:",
        "for ranks, copies in self._ties[1:]:",
        "test_copies_of_a_tied_weight_start_alike_are_summed_and_count_once",
    ),
    Fault(
        "row-parallel-sum-missing",
        "layers",
        'return collectives.reduce(x, grid.group("tp"))',
        'return collectives.mark_reduced(x, grid.group("tp"))',
        "test_a_column_feeds_a_row_with_nothing_between",
    ),
    Fault(
        "dropout-keys-of-a-later-call",
        "auto",
        "    masks.keys = keys",
        "    masks.keys = masks.keys",
        "test_dropout_is_the_same_in_every_layout_and_under_recomputation",
    ),
    Fault(
        "smoothing-over-a-shard-of-the-vocabulary",
        "layers",
        "gradient.sub_(scale[:, None] * (smoothing / self.vocab_size))",
        "gradient.sub_(scale[:, None] * (smoothing / z.shape[1]))",
        "test_the_loss_equals_cross_entropy",
    ),
    Fault(
        "balance-loss-not-summed-over-cp",
        "moe",
        'collectives.reduce(sums, grid.group("row"))',
        'collectives.reduce(sums, grid.group("tp"))',
        "test_every_layout_equals_plain_loops_with_every_option_on",
    ),
    Fault(
        "padding-counted-as-load",
        "moe",
        "(choices >= 0).flatten().int()",
        "(choices >= -1).flatten().int()",
        "test_every_path_equals_plain_loops_with_padding_and_dropped_tokens",
    ),
    Fault(
        "gradients-averaged-over-micro-batches",
        "pipeline",
        "scale_grads=False",
        "scale_grads=True",
        "test_every_schedule_gives_plain_pytorchs_numbers_as_lengths_change",
    ),
    Fault(
        "adapter-loses-its-rank",
        "lora",
        "(rank, alpha / rank)",
        "(rank, alpha)",
        "test_sections_and_plain_linears_have_the_gradients_of_the_formula",
    ),
    Fault(
        "mtp-targets-cross-documents",
        "gpt",
        "(documents.position_ids >= steps)",
        "(documents.position_ids >= 0)",
        "test_two_ahead_targets_stay_within_their_documents",
    ),
    Fault(
        "attention-window-one-too-wide",
        "packing",
        "tokens - sight.window + 1",
        "tokens - sight.window",
        "test_every_mix_of_options_equals_a_dense_mask",
    ),
    Fault(
        "resume-repeats-a-batch",
        "packing",
        'self.step = whole_number("step", state["step"], minimum=0)',
        'self.step = max(whole_number("step", state["step"], minimum=0) - 1, 0)',
        "test_a_run_resumes_after_any_step_on_any_number_of_ranks",
    ),
    Fault(
        "end-of-a-reply-not-trained",
        "data",
        "stop + len(_end_marker(closing, after, tokenizer))",
        "stop",
        "test_every_form_of_a_chat_is_its_rendering_with_only_the_replies_trained",
    ),
    Fault(
        "replicas-keep-their-own-gradients",
        "state",
        "if repeated := self._repeated and",
        "if repeated := False and",
        "test_all_take_the_first_ranks_gradient_exactly_in_one_message_an_axis",
    ),
    Fault(
        "shards-not-fsynced",
        "checkpoint",
        "file.flush()\n            os.fsync(file.fileno())",
        "file.flush()",
        "test_all_that_a_rename_publishes_is_durable_before_it_and_the_rename_after",
    ),
    Fault(
        "checksums-not-compared",
        "checkpoint",
        "if self.read_into(start, out) < len(out) or checksum(out) != expected:",
        "if self.read_into(start, out) < len(out):",
        "test_a_flipped_bit_in_any_byte_is_reported_with_the_name_of_its_file",
    ),
    Fault(
        "empty-slots-counted-as-pairs",
        "gpt",
        "(x * is_pair).sum()",
        "x.sum()",
        "test_packed_dpo_equals_its_formula_on_each_document_alone",
    ),
    Fault(
        "update-scaled-by-the-shards-shape",
        "optim",
        "(*parameter.shape[-2:])",
        "(*update.shape[-2:])",
        "test_shards_move_as_whole_matrices_do",
    ),
    Fault(
        "exact-sum-loses-its-low-digit",
        "state",
        "FixedPoint(top=20, bits=43, digits=2)",
        "FixedPoint(top=20, bits=43, digits=1)",
        "test_a_sum_is_the_float32_nearest_to_the_true_one_in_any_order",
    ),
    Fault(
        "tied-uses-added-as-floats",
        "state",
        "item.tied or x in adapted",
        "x in adapted",
        "test_each_use_of_a_tied_weight_is_a_term",
    ),
    Fault(
        "nan-passes-a-comparison",
        "testing",
        "math.inf if math.isnan(gap) else gap",
        "gap",
        "test_values_that_are_not_finite_never_pass",
    ),
    Fault(
        "gradients-not-cleared",
        "train",
        "self.optimizer.zero_grad()\n        return settings.lr",
        "return settings.lr",
        "test_the_loop_equals_a_plain_loop",
    ),
    Fault(
        "run-files-not-fsynced",
        "train",
        "os.fsync(file.fileno())\n            path.parent",
        "pass\n            path.parent",
        "test_what_a_run_needs_to_resume_is_fsynced",
    ),
]
