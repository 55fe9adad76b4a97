"""Real speech through openai/whisper-tiny, and its tokens against transformers'."""

import asyncio

import numpy as np
import pytest
import torch
from transformers import GenerationConfig, WhisperConfig, WhisperFeatureExtractor, WhisperForConditionalGeneration

from autodeploy.audio.live import Live
from autodeploy.bench.reproduce.speech import SMALL, write_model
from support.engines import start
from support.speech import (
    FRENCH,
    RATE,
    SENTENCES,
    WHISPER,
    bursts,
    clip,
    differences,
    encoded,
    hiss,
    recorded_speech,
    samples_of,
    speech,
    spoken,
    words,
)
from support.tiny_models import randomize


def real(test):
    return pytest.mark.slow(pytest.mark.hub(test))


@pytest.fixture(scope="module")
def reference():
    return WhisperForConditionalGeneration.from_pretrained(WHISPER, dtype=torch.float32, attn_implementation="eager")


def tokens_of_transformers(model, samples, timestamps=True, **options):
    """Of one window, between the opening and the end."""
    extract = WhisperFeatureExtractor(model.config.num_mel_bins, chunk_length=model.config.max_source_positions // 50)
    features = extract(samples, sampling_rate=RATE, return_tensors="pt").input_features
    options = {"task": "transcribe", "return_timestamps": timestamps, "force_unique_generate_call": True} | options
    tokens, config = model.generate(features, **options)[0].tolist(), model.generation_config
    tokens = tokens[tokens.index(config.decoder_start_token_id) + 4 - timestamps :]
    return [token for token in tokens if token != config.eos_token_id]


def tokens_of(result):
    return [token for segment in result.segments for token in segment.token_ids]


def assert_no_word_is_lost_or_added(text, sentences=SENTENCES):
    """The model mishears a few of a synthesiser's words, but puts others in their place."""
    changes = differences(" ".join(sentences), text)
    assert all(expected and heard and abs(len(expected) - len(heard)) <= 2 for expected, heard in changes), changes
    assert sum(len(expected) for expected, _ in changes) < 0.15 * len(words(" ".join(sentences)))


@real
@pytest.mark.parametrize("timestamps", [True, False])
@pytest.mark.parametrize("kind", ["recorded", "synthesised"])
def test_tokens_equal_those_of_transformers(whisper, reference, kind, timestamps):
    samples = samples_of(recorded_speech()) if kind == "recorded" else speech(SENTENCES[:3])[0]
    result = whisper.transcribe((samples, RATE), timestamps=timestamps)
    assert tokens_of(result) == tokens_of_transformers(reference, samples, timestamps)
    assert ("ask not what your country can do" if kind == "recorded" else "close all the windows") in result.text
    assert result.language == "en"


@real
def test_french_is_detected_reported_and_translated(whisper, reference):
    samples = spoken(FRENCH, "fr")
    late = np.concatenate((np.zeros(31 * RATE), hiss(4, 0.002), samples))
    result, delayed = whisper.transcribe([samples, late], sample_rate=RATE)
    assert result.language == delayed.language == "fr" and 0.5 < result.language_probability < 1
    assert "Bonjour tout le monde" in result.text and delayed.segments[0].start == pytest.approx(35, abs=0.5)
    english = whisper.transcribe((samples, RATE), task="translate")
    assert tokens_of(english) == tokens_of_transformers(reference, samples, task="translate")
    assert "coffee" in english.text


@real
@pytest.mark.parametrize("pause_s", [0.6, 0.05], ids=["cut at pauses", "cut by timestamps"])
def test_no_word_is_lost_at_the_cuts_and_times_do_not_drift(whisper, pause_s):
    samples, starts = speech(SENTENCES, pause_s)
    results = list(whisper.transcribe_async((samples, RATE), streaming=True))
    assert len(results) > 10 and "".join(one.text_diff for one in results) == results[-1].text
    assert_no_word_is_lost_or_added(results[-1].text)
    times = [time for segment in results[-1].segments for time in (segment.start, segment.end)]
    assert times == sorted(times) and 60 < times[-1] == pytest.approx(len(samples) / RATE, abs=1)
    heard = np.cumsum([0, *(len(segment.text) for segment in results[-1].segments[:-1])])
    said = np.cumsum([0, *(len(sentence) + 1 for sentence in SENTENCES[:-1])])
    assert times[::2] == pytest.approx(np.interp(heard, said, starts), abs=1)  # by how much text has gone before


@real
def test_any_channels_rate_and_type_give_the_same_words(whisper):
    samples = clip(SENTENCES[12])
    centre = np.eye(6)[2, :, None] * samples
    forms = [
        (np.int16(samples * 2**15), RATE),
        (samples * 2**15, RATE),
        encoded(samples, "wav", "pcm_u8", 11025),
        encoded(np.stack([samples, -samples]), "mp4", "aac", 44100, "stereo"),
        encoded(centre, "flac", "flac", 96000, "5.1"),
    ]
    assert [words(one.text) for one in whisper.transcribe(forms)] == [words(SENTENCES[12])] * len(forms)


@real
def test_no_text_is_invented(whisper):
    click = np.eye(1, 3 * RATE, 9000)[0]
    sounds = [np.zeros(0), np.zeros(5 * RATE), hiss(5), hiss(0.5, 0.01), click, bursts(4) / 10]
    assert {(one.text, one.language) for one in whisper.transcribe(sounds, sample_rate=RATE)} == {("", None)}
    assert whisper.transcribe((click, RATE), no_speech_threshold=None).text
    assert whisper.transcribe((spoken("Yes."), RATE)).text == "Yes."


@real
def test_clips_with_one_long_prompt_keep_their_own_words(whisper, reference):
    a, b, prompt = spoken(SENTENCES[0]), spoken(SENTENCES[3]), " ".join(SENTENCES[8:14])
    assert whisper.options.kv_cache_config.enable_block_reuse
    encodings = whisper.stats().encoded_inputs
    results = whisper.transcribe([a, b, a], sample_rate=RATE, prompt=prompt)
    assert whisper.stats().encoded_inputs == encodings + 3  # finding the language takes no run of its own
    ids = whisper.tokenizer.get_prompt_ids(prompt, return_tensors="pt")
    alone = [tokens_of_transformers(reference, samples, prompt_ids=ids) for samples in (a, b)]
    assert [tokens_of(result) for result in results] == [*alone, alone[0]] and alone[0] != alone[1]


@real
def test_live_audio_settles_every_word_once(whisper):
    samples, live, settled = speech(SENTENCES[:6], 0.4)[0], Live(whisper.transcribe_async, RATE), []
    for start_at in range(0, len(samples), 3 * RATE):
        live.feed(samples[start_at : start_at + 3 * RATE])
        settled += asyncio.run(live.update(ended=False))[0]
    assert len(settled) >= 3 and live.detected.language == "en"
    settled += asyncio.run(live.update(ended=True))[0]
    assert_no_word_is_lost_or_added("".join(segment.text for segment in settled), SENTENCES[:6])


@pytest.mark.gpu
def test_captured_steps_keep_the_rules(tmp_path):
    write_model(tmp_path, SMALL | {"width": 128}, window_s=6)
    model = randomize(WhisperForConditionalGeneration(WhisperConfig.from_pretrained(tmp_path)).eval(), 0)
    model.generation_config = GenerationConfig.from_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    clips = [bursts(6, seed) * 0.5**seed for seed in range(5)]
    with start(tmp_path) as llm:
        for timestamps in (True, False):
            options = {"timestamps": timestamps, "max_tokens": 24, "no_speech_threshold": None, "guard_loops": False}
            for samples, result in zip(clips, llm.transcribe(clips, sample_rate=RATE, **options), strict=True):
                expected, first = (
                    tokens_of_transformers(model, samples, timestamps, max_new_tokens=24),
                    result.segments[0],
                )
                assert first.token_ids == expected[: len(first.token_ids)] and len(first.token_ids) >= 3
