"""Synthesised speech, audio files, and a tiny speech model."""

import dataclasses
import difflib
import functools
import io
import json
import os
import re
import shutil
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest

from autodeploy.audio.sources import blocks_of
from autodeploy.bench.reproduce.speech import SMALL, write_model
from support.engines import PATIENCE_S, edit_json, saying, start

RATE = 16000
WHISPER = "openai/whisper-tiny"
SENTENCES = [
    "The morning train was late again, so we walked to the office together.",
    "My sister bought a small house near the river last summer.",
    "Please remember to close all the windows before you leave the building.",
    "The children played in the garden until it was too dark to see.",
    "Nobody in the village could explain where the money had come from.",
    "We will need three more chairs and a bigger table for the meeting.",
    "The doctor told him to drink more water and to sleep for eight hours.",
    "After the storm, the streets were covered with leaves and broken branches.",
    "She has been learning to play the piano since the beginning of the year.",
    "Our teacher always said that a good question is better than a quick answer.",
    "The restaurant on the corner makes the best coffee in the city.",
    "They decided to travel by ship because the tickets were much cheaper.",
    "It is important to understand the problem before you try to solve it.",
    "The museum will be open every day except Monday during the winter.",
    "He found an old letter from his grandfather at the bottom of the box.",
    "Thank you all for listening, and have a safe journey home.",
]
FRENCH = "Bonjour tout le monde. Je voudrais une tasse de café, s'il vous plaît. Merci beaucoup et bonne journée."


def samples_of(audio, given_rate=None):
    return np.concatenate([np.empty(0, np.float32), *blocks_of(audio, given_rate, RATE, None)])


@functools.cache
def spoken(text, voice="en-us"):
    """With no silence at either end."""
    if not shutil.which("espeak-ng"):
        pytest.skip("needs espeak-ng")
    command = ["espeak-ng", "--stdout", "-v", voice, "-s", "150", text]
    samples = samples_of(subprocess.run(command, capture_output=True, check=True).stdout)
    loud = np.flatnonzero(np.abs(samples) > 0.005)
    return samples[loud[0] : loud[-1]]


def clip(text):
    return np.pad(spoken(text), RATE // 4)


def speech(sentences, pause_s=0.6, noise=0.0):
    """The samples, and when each sentence starts."""
    parts = [np.pad(spoken(sentence), (0, round(pause_s * RATE))) for sentence in sentences]
    samples = np.concatenate(parts)
    return samples + hiss(len(samples) / RATE, noise), np.cumsum([0, *map(len, parts[:-1])]) / RATE


def hiss(seconds, level=0.1, seed=0):
    return np.random.default_rng(seed).normal(0, level, round(seconds * RATE)).astype(np.float32)


def recorded_speech():
    """jfk.flac of openai/whisper's tests: from $SPEECH_SAMPLE, or from a shared folder beside the project."""
    path = Path(os.environ.get("SPEECH_SAMPLE") or Path(__file__).parents[3] / "shared/audio/jfk.flac")
    if not path.is_file():
        pytest.skip("needs jfk.flac, named by SPEECH_SAMPLE")
    return path


def encoded(samples, container="wav", codec="pcm_s16le", rate=RATE, layout="mono"):
    """A file's bytes. `samples` are mono at `RATE`, or (channels, samples) for `layout`."""
    av, given = pytest.importorskip("av"), "mono" if samples.ndim == 1 else layout
    with av.open(data := io.BytesIO(), "w", format=container) as file:
        stream = file.add_stream(codec, rate=rate, layout=layout)
        file.start_encoding()
        for part in np.array_split(np.float32(samples).T, 1 + samples.shape[-1] // RATE):
            frame = av.AudioFrame.from_ndarray(part.reshape(1, -1).copy(), format="flt", layout=given)
            frame.sample_rate = RATE
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
    return data.getvalue()


def words(text):
    return re.findall(r"[\w']+", text.lower())


def differences(expected, text):
    """The runs of words that differ, as (expected, heard)."""
    a, b = words(expected), words(text)
    changes = difflib.SequenceMatcher(None, a, b, autojunk=False).get_opcodes()
    return [(a[i:j], b[k:m]) for kind, i, j, k, m in changes if kind != "equal"]


def bursts(seconds, seed=0):
    """Noise that comes and goes as syllables do, and never pauses."""
    samples = hiss(seconds, seed=seed)
    return samples * np.float32(0.6 + 0.4 * np.sign(np.sin(2 * np.pi * np.arange(len(samples)) / RATE - 0.5) - 0.6))


class Dictated:
    """A tiny Whisper with a window of 6 s, in the real engine, which says what it is told to.

    A script is a list of text and times. If it ends with None, its last token goes on for ever.
    """

    def __init__(self, folder):
        write_model(folder, SMALL, window_s=6)
        generation = json.loads((folder / "generation_config.json").read_text())
        edit_json(folder / "generation_config.json", suppress_tokens=generation["suppress_tokens"][1:])
        self.folder, self.llm = folder, start(folder, skip_loading_weights=True)
        self.requests, self.script, self._generate = [], None, self.llm.generate_async
        self.llm.generate_async, self.going = self._submit, threading.Event()
        self.going.set()  # while it is clear, the engine waits

    def say(self, *scripts):
        """One for each request that follows. The last is repeated."""
        self.requests = []
        self.script = lambda index: scripts[min(index, len(scripts) - 1)]

    def _wait(self, *arguments):
        assert self.going.wait(PATIENCE_S)

    def _submit(self, prompt, params, streaming):
        script, said = params.script, []
        if self.script and params.max_tokens > 1:
            items = self.script(len(self.requests))
            for item in items:
                if isinstance(item, str):
                    said += self.llm.tokenizer.encode(item, add_special_tokens=False)
                elif item is not None:
                    said.append(script.alphabet.first_timestamp + round(item * 50))
            said += [script.alphabet.end] * (items[-1] is not None)
            self.requests.append((prompt["prompt_token_ids"], params))
        opening = [ids.start for ids in script.opening]
        processors = [self._wait, saying([*opening, *said, *said[-1:] * 448])] if self.script else None
        return self._generate(prompt, dataclasses.replace(params, logits_processor=processors), streaming)
