"""Runs a tiny model of every causal LM and sequence-to-sequence type in transformers through the engine.

The batch is mixed, in chunks and padded. Each must equal transformers or be refused with a reason. Exits with 1 if any
is wrong or crashes, or is no longer equal where docs/models.md says so for this version of transformers.
"""

import argparse
import re
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import transformers

from autodeploy import UnsupportedModelError, transforms
from autodeploy import custom_ops as ops
from autodeploy.errors import first_line
from support.engines import assert_follows, logits_of, random_prompts, start
from support.kinds import compiling, count
from support.seq2seq import SEQ2SEQ_TYPES, assert_follows_encoder, tiny_seq2seq
from support.tiny_models import MODEL_TYPES, tiny_model

DOCUMENT = Path(__file__).parents[1] / "docs" / "models.md"
KINDS = {
    "causal": ("## Every type\n", sorted(MODEL_TYPES)),
    "seq2seq": ("## Every sequence-to-sequence type\n", SEQ2SEQ_TYPES),
}
OPTIONS = {
    "max_num_tokens": 16,
    "max_batch_size": 4,
    "cuda_graph_config": {},
    "kv_cache_config": {"tokens_per_block": 4},
    "compile_cache": False,
}
LAYERS = {
    ops.paged_attention: "attention",
    ops.paged_cross_attention: "cross-attention",
    ops.latent_attention: "latents",
    ops.paged_select_keys: "sparse",
    ops.cached_conv: "convolution",
    ops.cached_recurrence: "recurrence",
    ops.moe: "experts",
    ops.expert_linear: "unfused experts",
}


class Outcome(NamedTuple):
    verdict: str
    """equal, refused, no reference, WRONG or CRASHED"""
    reason: str = ""
    layers: str = ""
    fusions: str = ""


def is_causal(model):
    (tokens,) = random_prompts(12)
    return torch.allclose(logits_of(model, tokens)[:6], logits_of(model, tokens[:6] + tokens[:6])[:6], atol=1e-4)


def outcome(kind, model_type):
    paired = kind == "seq2seq"
    with tempfile.TemporaryDirectory() as folder:
        try:
            model = tiny_seq2seq(model_type) if paired else tiny_model(model_type, attn_implementation="eager")
            causal = paired or is_causal(model)
            model.save_pretrained(folder)
        except Exception as error:
            return Outcome("no reference", " ".join(first_line(error).split(". ")[0].split()).rstrip(":"))
        reports, run_passes = [], transforms.run_passes
        recording = mock.patch.object(
            transforms, "run_passes", lambda *args, **kwargs: reports.extend(run_passes(*args, **kwargs)) or reports
        )
        try:
            with recording, compiling() as compiled, start(folder, **OPTIONS) as llm:
                if llm.encoder:
                    assert_follows_encoder(model, llm, sources=(16, 1, 11), prompts=(1, 9, 40), new_tokens=4)
                else:
                    assert_follows(model, llm, lengths=(1, 9, 40), new_tokens=4)
        except UnsupportedModelError as error:
            reason = str(error).partition("this model: ")[2].split(". ")[0].rstrip(".") or str(error)
            return Outcome("refused", reason if causal else f"Not causal in transformers. {reason}")
        except Exception as error:
            return Outcome(
                "WRONG" if "Not equal to tolerance" in str(error) else "CRASHED", " ".join(str(error).split())
            )
    layers = (name for op, name in LAYERS.items() if count(compiled[0], op))
    fusions = (report.name.removeprefix("fuse_") for report in reports if report.matches and "fuse_" in report.name)
    return Outcome("equal", "", ", ".join(layers), ", ".join(fusions))


def tables(heading, outcomes):
    def table(verdict, *columns):
        rows = (
            (f"`{name}`", *(getattr(x, c) for c in columns)) for name, x in outcomes.items() if x.verdict == verdict
        )
        lines = [("Type", *map(str.capitalize, columns)), ("---",) * (1 + len(columns)), *rows]
        return "".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |\n" for line in lines)

    counts = Counter(x.verdict for x in outcomes.values())
    return (
        f"{heading}\nOf the {len(outcomes)} types in transformers {transformers.__version__}, {counts['equal']} equal "
        f"it, {counts['refused']} are refused, and {counts['no reference']} have no tiny model to compare with.\n\n"
        f"### Equal\n\nFusions are the [`fuse_` passes](passes.md#the-pipeline) that applied.\n\n"
        f"{table('equal', 'layers', 'fusions')}\n### Refused\n\n{table('refused', 'reason')}\n"
        f"### Not compared\n\n{table('no reference', 'reason')}"
    )


def section(heading):
    """The document before the section, its text, and the document after it."""
    before, _, rest = DOCUMENT.read_text().partition(heading)
    text, separator, after = rest.partition("\n## ")
    return before, text, separator + after


def documented(heading):
    """The types that the document lists as equal, if it was written for this version."""
    summary, equal, *_ = f"{section(heading)[1]}###".split("###")
    return re.findall(r"^\| `(.+?)`", equal, re.MULTILINE) if f" {transformers.__version__}," in summary else []


def take(kind, types, write):
    """Returns whether all is well."""
    heading, outcomes = KINDS[kind][0], {}
    for name in types:
        outcomes[name] = outcome(kind, name)
        print(name, *(cell[:400] for cell in outcomes[name]), sep="\t", flush=True)
    counts = Counter(x.verdict for x in outcomes.values())
    print(kind, dict(counts))
    lost = [] if write else [x for x in documented(heading) if x in outcomes and outcomes[x].verdict != "equal"]
    if lost:
        print("No longer equal:", *lost)
    if counts["WRONG"] or counts["CRASHED"] or lost:
        return False
    if write:
        before, _, after = section(heading)
        DOCUMENT.write_text(before + tables(heading, outcomes) + after)
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", choices=KINDS, help="only the types of this kind")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("types", nargs="*", default=[], help="model types (default: all)")
    choice.add_argument("--write", action="store_true", help=f"rewrite the tables in docs/{DOCUMENT.name}")
    arguments = parser.parse_args()
    known = {kind: types for kind, (_, types) in KINDS.items() if arguments.kind in (None, kind)}
    if unknown := sorted(set(arguments.types).difference(*known.values())):
        parser.error(f"{unknown[0]} is not such a type in transformers {transformers.__version__}")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    chosen = {kind: [x for x in types if x in (arguments.types or types)] for kind, types in known.items()}
    results = [take(kind, types, arguments.write) for kind, types in chosen.items() if types]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
