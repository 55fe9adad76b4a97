"""Chooses what a drawing shows: a box for each op, short chain of ops, or run of folded layers."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from autodeploy.transforms.display.folding import Section, Twins, is_within, sections
from autodeploy.transforms.display.history import Mark, View
from autodeploy.transforms.snapshot import Op

_MAX_CHAIN_CHARS = 26
_MAX_CAPTION_CHARS = 28


@dataclass(eq=False)
class Box:
    ops: list[Op]
    mark: Mark | None
    section: int
    folds: str = ""
    """The layers that it stands for."""
    parents: list["Box"] = field(default_factory=list)
    is_terminal: bool = False
    """An input or an output of what is drawn."""
    module: str = ""
    """Left out where it would say little: for views, and for the ops between a module's submodules."""

    @property
    def label(self) -> str:
        if self.is_terminal:
            return self.ops[0].name
        return self.folds or " · ".join(op.function for op in self.ops)

    @property
    def caption(self) -> str:
        if self.folds:
            return f"{len(self.ops):,} ops, folded"
        parts = self.module.split(".")
        module = ".".join(parts[max((n for n, part in enumerate(parts) if not part.isdigit()), default=0) :])
        module = module if len(module) <= _MAX_CAPTION_CHARS else f"…{module[1 - _MAX_CAPTION_CHARS :]}"
        sizes = "\N{MULTIPLICATION SIGN}".join("?" if size < 0 else str(size) for size in self.ops[-1].shape or ())
        return f"{module} {sizes}".strip()

    @property
    def tooltip(self) -> str:
        outcome = [f"{self.mark.label}: {self.mark.reason}".removesuffix(": ")] if self.mark else []
        code = [] if self.folds or self.is_terminal else [op.code() for op in self.ops]
        return "\n".join(filter(None, [self.folds or self.ops[0].module, *outcome, *code]))


def find_boxes(view: View, twins: dict[str, Twins], module: str) -> tuple[list[Box], list[Section]]:
    """The boxes, each after its parents, and the sections that they refer to. Weights and sizes are left out."""
    ops = [op for op in view.ops.values() if op.flows and op.kind != "placeholder" and is_within(op.module, module)]
    parts = [Section([]), *sections(ops, twins)]  # the first is for inputs that would sit inside a layer's frame
    readers = Counter(name for op in view.ops.values() if op.flows for name in op.inputs)
    boxes: list[Box] = []
    holder: dict[str, Box] = {}
    shared: set[str] = set()  # what an earlier layer has read, such as RoPE's angles

    def parents_of(names: Iterable[str], index: int) -> list[Box]:
        flowing = [name for name in names if view.ops[name].flows]
        for name in flowing:
            # A line from the first layer's inputs to a later layer would run the length of the drawing.
            again = name in shared and bool(parts[index].title) and holder[name].section != index
            if name not in holder or again:
                place = 0 if parts[index].title and not again else index
                holder[name] = Box([view.ops[name]], None, place, is_terminal=True)
                boxes.append(holder[name])
        return list(dict.fromkeys(holder[name] for name in flowing))

    for index, section in enumerate(parts):
        read = dict.fromkeys(name for op in section.ops for name in op.inputs)
        if section.folded:
            own = {op.name for op in section.ops}
            marks = {view.marks.get(op.name) for op in section.ops if op.computes}
            outside = [name for name in read if name not in own]
            parents = parents_of([x for x in outside if x not in shared], index) or parents_of(outside, index)
            boxes.append(Box(section.ops, marks.pop() if len(marks) == 1 else None, index, section.title, parents))
            holder |= dict.fromkeys(own, boxes[-1])
            continue
        for op in section.ops:
            box = Box([op], view.marks.get(op.name), index, "", parents_of(op.inputs, index), op.kind == "output")
            if len(box.parents) == 1 and _continues(box.parents[0], box, readers):
                box = box.parents[0]
                box.ops.append(op)
            else:
                boxes.append(box)
            holder[op.name] = box
        shared |= read.keys() if section.title else set()
    _name_modules(boxes, ops)
    return sorted(boxes, key=lambda box: box.section), parts


def _name_modules(boxes: list[Box], ops: list[Op]) -> None:
    containers = {op.module.rpartition(".")[0] for op in ops}
    for box in boxes:
        if any(op.computes for op in box.ops) and box.ops[0].module not in containers:
            box.module = box.ops[0].module


def _continues(chain: Box, box: Box, readers: Counter[str]) -> bool:
    last, op = chain.ops[-1], box.ops[0]
    plain = not (chain.folds or chain.is_terminal or box.is_terminal) and readers[last.name] == 1
    alike = (chain.mark, chain.section, last.module) == (box.mark, box.section, op.module)
    return plain and alike and len(chain.label) + len(op.function) + 3 <= _MAX_CHAIN_CHARS
