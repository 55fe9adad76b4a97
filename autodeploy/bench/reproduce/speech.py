"""Audio seconds per second through `LLM.transcribe`, and the memory that long audio takes."""

import json
import statistics
import sys
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import autodeploy
from autodeploy.bench.reproduce.job import Job, print_row
from autodeploy.errors import EngineError

MODELS = ("whisper-large-v3-turbo",)
COLUMNS = ("Model", "Audio", "Timestamps", "Audio s/s", "Peak MiB, host + GPU", "Target")
_RATE, _CLIP_S, _TOKENS, _RUNS = 16000, 30, 100, 5
_TARGETS = {1: "500", 64: "4,000"}
TURBO = {"width": 1280, "heads": 20, "encoder_layers": 32, "decoder_layers": 4, "bins": 128, "words": 50257}
SMALL = {"width": 32, "heads": 2, "encoder_layers": 1, "decoder_layers": 1, "bins": 16, "words": 512}
_LANGUAGES = ("en", "fr", *(f"l{index}" for index in range(98)))


def write_model(folder: Path, shape: dict[str, int], window_s: int = _CLIP_S) -> None:
    """All the files of a Whisper but its weights, with a made-up tokenizer."""
    from autodeploy.bench.checkpoint import made_up_tokenizer

    end = shape["words"]
    marks = end + 2 + len(_LANGUAGES)  # translate, transcribe, one unused, previous, no speech, no timestamps
    ids = {"bos_token_id": end, "eos_token_id": end, "pad_token_id": end, "decoder_start_token_id": end + 1}
    config = ids | {
        "model_type": "whisper",
        "architectures": ["WhisperForConditionalGeneration"],
        "dtype": "bfloat16",
        "vocab_size": marks + 7 + 50 * window_s,
        "d_model": shape["width"],
        "num_mel_bins": shape["bins"],
        "max_source_positions": 50 * window_s,
    }
    for part in ("encoder", "decoder"):
        config |= {f"{part}_layers": shape[f"{part}_layers"], f"{part}_attention_heads": shape["heads"]}
        config |= {f"{part}_ffn_dim": 4 * shape["width"]}
    generation = ids | {
        "is_multilingual": True,
        "lang_to_id": {f"<|{code}|>": end + 2 + index for index, code in enumerate(_LANGUAGES)},
        "task_to_id": {"translate": marks, "transcribe": marks + 1},
        "prev_sot_token_id": marks + 3,
        "no_timestamps_token_id": marks + 5,
        "max_initial_timestamp_index": 50,
        "suppress_tokens": list(range(end, marks + 5)),  # with the end among them, every clip runs to max_tokens
    }
    features = {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": shape["bins"]}
    files = {
        "config": config,
        "generation_config": generation,
        "preprocessor_config": features | {"chunk_length": window_s},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    made_up_tokenizer(end).save_pretrained(folder)


def measure(job: Job) -> None:
    """Random weights say nothing, and say it in loops, so the gate and the guard are off. The language is detected."""
    from autodeploy.bench.backends.device import device_name

    if job.name not in MODELS:
        raise EngineError(f"This section has only the shape {MODELS[0]}.")
    write_model(job.scratch, SMALL if job.small else TURBO)
    tokens, counts, minutes = (8, (1, 3), (1, 2)) if job.small else (_TOKENS, tuple(_TARGETS), (10, 60))
    options = {"sample_rate": _RATE, "max_tokens": tokens, "no_speech_threshold": None, "guard_loops": False}
    random = np.random.default_rng(0)
    with autodeploy.LLM(job.scratch, **{"skip_loading_weights": True} | job.overrides) as llm:
        print(device_name(llm.options.device), file=sys.stderr)
        for count in counts:
            clips = list(random.standard_normal((count, _CLIP_S * _RATE), np.float32) / 10)
            for timestamps in (False, True):
                runs = [_timed(llm, clips, count * tokens, timestamps=timestamps, **options) for _ in range(1 + _RUNS)]
                rate = f"{count * _CLIP_S / statistics.median(runs[1:]):,.0f}"
                audio = f"{count} clip{'s' * (count > 1)}"
                print_row(job.name, audio, "on" if timestamps else "off", rate, "", _TARGETS.get(count, ""))
        for index, length in enumerate((minutes[0], *minutes)):  # the first warms up
            samples = np.tile(clips[0], length * 60 // _CLIP_S)
            samples.reshape(-1, 4 * _RATE)[:, -_RATE * 6 // 10 :] = 0  # a pause every four seconds
            with _Peaks(llm.options.device) as peaks:
                elapsed_s = _timed(llm, [samples], len(samples) // (_CLIP_S * _RATE) * tokens, **options)
            if index:
                target = "the same memory" * (length == minutes[-1])
                print_row(job.name, f"{length} minutes", "on", f"{60 * length / elapsed_s:,.0f}", peaks, target)


def _timed(llm: "autodeploy.LLM", audio: list[np.ndarray], least_tokens: int, **options: Any) -> float:
    before, started = llm.stats().generated_tokens, time.perf_counter()
    llm.transcribe(audio, **options)
    elapsed_s = time.perf_counter() - started
    if (count := llm.stats().generated_tokens - before) < least_tokens:
        raise EngineError(f"Only {count} of {least_tokens} tokens were generated.")
    return elapsed_s


class _Peaks:
    """The most memory in use, beyond what was at the start."""

    def __init__(self, device: Any) -> None:
        import torch

        self._cuda = torch.cuda if device.type == "cuda" else None
        self._device, self._process, self._done = device, psutil.Process(), threading.Event()
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self) -> "_Peaks":
        self._host = self._first_host = self._process.memory_info().rss
        if self._cuda:
            self._cuda.reset_peak_memory_stats(self._device)
        self._first_gpu = self._cuda.memory_allocated(self._device) if self._cuda else 0
        self._thread.start()
        return self

    def _watch(self) -> None:
        while not self._done.wait(0.005):
            self._host = max(self._host, self._process.memory_info().rss)

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self._thread.join()
        self._gpu = self._cuda.max_memory_allocated(self._device) if self._cuda else 0

    def __str__(self) -> str:
        return f"{(self._host - self._first_host) / 2**20:,.0f} + {(self._gpu - self._first_gpu) / 2**20:,.0f}"
