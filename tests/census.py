"""Tries a tiny model of every causal LM type in transformers: python tests/census.py [TYPE...]

Each must equal transformers or be refused with a reason. Exits with 1 if any is wrong or crashes.
"""

import sys
import tempfile
import warnings
from collections import Counter

import transformers

from autodeploy import AutoDeployError
from autodeploy.errors import first_line
from support.engines import assert_follows, logits_of, start
from support.tiny_models import MODEL_TYPES, tiny_model


def outcome(model_type):
    with tempfile.TemporaryDirectory() as folder:
        try:
            model = tiny_model(model_type, attn_implementation="eager")
            logits_of(model, [3, 4, 5])
            model.save_pretrained(folder)
        except Exception as error:
            return "no reference", first_line(error)
        try:
            with start(folder, max_num_tokens=16, kv_cache_config={"tokens_per_block": 4}, compile_cache=False) as llm:
                assert_follows(model, llm, lengths=(1, 9, 40), new_tokens=4)
        except Exception as error:
            if isinstance(error, AutoDeployError) and not isinstance(error, RuntimeError):
                return "refused", first_line(error)
            return "WRONG" if "Not equal to tolerance" in str(error) else "CRASHED", " ".join(str(error).split())
    return "equal", ""


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    counts = Counter()
    for name in sys.argv[1:] or MODEL_TYPES:
        verdict, reason = outcome(name)
        counts[verdict] += 1
        print(name, verdict, reason[:240], sep="\t", flush=True)
    print(dict(counts))
    sys.exit(bool(counts["WRONG"] or counts["CRASHED"]))
