"""How the engine would share out the device's memory."""

import dataclasses
import math
from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from torch.fx import Graph, Node

from autodeploy.compile.model import CompiledModel
from autodeploy.custom_ops import CacheLayout
from autodeploy.custom_ops.cross import CROSS
from autodeploy.options import Options
from autodeploy.runtime.config import Limits
from autodeploy.runtime.memory import free_bytes, pool_bytes
from autodeploy.runtime.sampler import Sampler
from autodeploy.runtime.tables import Paging
from autodeploy.sizing import (
    fitting_encoder,
    fitting_length,
    limits_for,
    pool_capacity,
    require_room,
    with_memory_share,
)
from autodeploy.transforms.display.table import Row, Table
from autodeploy.transforms.repeats import fold_numbers
from autodeploy.weights.recipes import Packed


@dataclass(frozen=True)
class MemoryPlan:
    weight_bytes: int
    layout: CacheLayout
    limits: Limits
    free_bytes: int
    step_bytes: int
    """An estimate, of what the engine measures by running its largest step."""
    num_pages: int
    """An estimate, since it follows from the two above."""
    packed: dict[str, int]
    """Of the weights' bytes, those in each quantised form."""
    from_config: bool
    """Whether a checkpoint's config had to tell which of its layers are quantised."""
    draft: "MemoryPlan | None" = None
    """That of a draft model on the same device."""

    @property
    def cache_bytes(self) -> int:
        return self.num_pages * self.layout.page_bytes(self.limits.page_size)

    @property
    def paging(self) -> Paging:
        return Paging.of(self.layout, self.limits)

    @property
    def token_bytes(self) -> int:
        """While the token is within every window."""
        return len(self.paging.windows) * self.layout.token_bytes

    @property
    def num_tokens(self) -> int:
        return self.num_pages // max(len(self.layout.windows), 1) * self.limits.page_size

    def require_fit(self, model: CompiledModel, options: Options) -> None:
        """Raise what the engine would."""
        require_room(model, options.device)
        limits = fitting_encoder(model, self.paging, self.num_pages, self.limits)
        fitting_length(self.paging, self.num_pages, limits, options)


def plan_memory(model: CompiledModel, options: Options, draft: MemoryPlan | None = None) -> MemoryPlan:
    limits, free = limits_for(model, options), free_bytes(options.device)
    step = max(_largest_op(model.body, limits.max_num_tokens), _largest_op(model.head, limits.max_logit_rows))
    if model.encoder:
        each = limits.max_encoder_len if model.encoder_info and model.encoder_info.features else 1
        step = max(step, _largest_op(model.encoder, limits.max_encoder_tokens // each))
    from_config = bool(model.info.quantization)
    plan = MemoryPlan(model.weight_bytes, model.cache_layout, limits, free, step, 0, _packed(model), from_config, draft)
    draft_weights, draft_cache = (draft.weight_bytes, draft.cache_bytes) if draft else (0, 0)
    taken = model.weight_bytes + step + draft_weights
    # The engine takes its share of what is free once the weights are loaded. Here they are not, so the share shrinks.
    left = free - taken - draft_cache / options.kv_cache_config.free_gpu_memory_fraction
    if left <= 0:
        return plan
    idle: Any = SimpleNamespace(rehearse=lambda: None)
    pages = pool_capacity(model, idle, plan.paging, limits, with_memory_share(options, left / free))
    reserved = taken + draft_cache + Sampler.extra_bytes(limits.max_batch_size + 1, model.info.vocab_size)
    room = pool_bytes(options.device, idle.rehearse, 1.0, reserved, free) // plan.layout.page_bytes(limits.page_size)
    return dataclasses.replace(plan, num_pages=max(min(pages, room - 1), 0))


def _packed(model: CompiledModel) -> dict[str, int]:
    sizes: Counter[str] = Counter()
    for recipe in dict.fromkeys(model.recipes.values()):
        if isinstance(recipe, Packed):
            form = recipe.form
            words = [form.kind, f"groups of {form.group}" if form.group else "by row"]
            words += ["act-order"] * bool(form.order) + ["FP8 inputs"] * form.rounds_inputs
            sizes[", ".join(words)] += recipe.nbytes
    return dict(sizes)


def _largest_op(graph: Graph, num_tokens: int) -> int:
    """The most bytes that one op reads and writes, besides weights."""

    def nbytes(node: Node) -> int:
        if node.op == "get_attr" or (spec := node.meta.get("spec")) is None:
            return 0
        return math.prod(num_tokens if size < 0 else size for size in spec.shape) * spec.dtype.itemsize

    working = (node for node in graph.nodes if not getattr(node.target, "is_view", False))
    return max(sum(map(nbytes, (node, *node.all_input_nodes))) for node in working)


def in_units(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**power:,.1f} {('B', 'KiB', 'MiB', 'GiB')[power]}".replace(".0 ", " ")


def memory_table(plan: MemoryPlan) -> Table:
    limits, windows, page_bytes = plan.limits, plan.paging.windows, plan.layout.page_bytes(plan.limits.page_size)
    per_token = "exact"
    if any(windows):
        per_token += f"; {in_units(windows.count(None) * plan.layout.token_bytes)} once it has left the windows"
    sequence_pages = int(plan.paging.peak_pages(limits.max_seq_len - 1))
    rows = [
        (
            "Weights",
            in_units(plan.weight_bytes),
            "estimate: by the config" if plan.from_config else "exact, with position tables",
        ),
        ("Cache per token", in_units(plan.token_bytes), per_token),
        (f"Cache for {limits.max_seq_len:,} tokens", in_units(sequence_pages * page_bytes), "exact: one full sequence"),
        ("Free memory", in_units(plan.free_bytes), "now, before loading"),
        ("Activations", in_units(plan.step_bytes), f"estimate: the largest op at {limits.max_num_tokens:,} tokens"),
        ("Cache pool", in_units(plan.cache_bytes), f"estimate: {plan.num_pages:,} pages"),
    ]
    if windows:
        rows.append(("Tokens that fit", f"{plan.num_tokens:,}", "estimate: all sequences together"))
    if length := limits.max_encoder_len:
        size = in_units(plan.paging.source_pages(length) * page_bytes)
        rows.insert(3, (f"Cache for an encoder's {length:,}", size, "exact: one input, for cross-attention"))
    if state_pages := plan.paging.state_pages:
        rows.insert(2, ("State per sequence", in_units(state_pages * page_bytes), "exact: recurrent layers"))
        rows.append(("States that fit", f"{plan.num_pages // state_pages:,}", "estimate: tokens share their pool"))
    rows[1:1] = [("  of which packed", in_units(size), form) for form, size in plan.packed.items()]
    if draft := plan.draft:
        rows.append(("Draft model's weights", in_units(draft.weight_bytes), "by its config"))
        rows.append(("Draft model's cache pool", in_units(draft.cache_bytes), f"estimate: {draft.num_pages:,} pages"))
    notes = []
    if 0 < plan.num_pages < sequence_pages:
        notes.append(f"The pool is too small for one sequence of {limits.max_seq_len:,} tokens.")
    return Table(("What", "Size", "Basis"), [Row(cells) for cells in rows], notes)


def cache_table(plan: MemoryPlan) -> Table:
    layout, rows = plan.layout, []
    for group, window in enumerate(layout.windows):
        members = [index for index, (own, _) in enumerate(layout.places) if own == group]
        kinds = dict.fromkeys(layout.layers[index] for index in members)
        heads = "; ".join(f"{x.kv_heads} heads, keys of {x.key_size}, values of {x.value_size}" for x in kinds)
        kept = "the encoder's" if window == CROSS else f"last {window:,}" if window else "all"
        rows.append(Row((str(group), fold_numbers(members), kept, heads)))
    size = plan.limits.page_size
    note = f"A page holds {size} tokens of one group, in {in_units(layout.page_bytes(size))}. Groups share the pool."
    return Table(("Group", "Attention layers", "Tokens kept", "Each layer"), rows, [note])
