"""`LLM.transcribe`, over a model that says what each test needs."""

import asyncio
import contextlib
import gc
import io
import json
import random
import shutil
import threading
import weakref

import numpy as np
import psutil
import pytest

from autodeploy import AudioError, EngineError, OptionError, Segment, Transcript, UnsupportedModelError
from autodeploy.audio import listening
from autodeploy.audio.handle import Progress, TranscriptionHandle
from autodeploy.audio.reading import Reader
from autodeploy.audio.recording import LOOKAHEAD
from autodeploy.cli import main
from autodeploy.errors import ModelLoadError
from autodeploy.frontend.info import ModelSource
from autodeploy.frontend.speech import read_speech_format
from autodeploy.runtime.scripts import Alphabet, ScriptedParams
from support.engines import PATIENCE_S, edit_json, eventually, start
from support.speech import RATE, bursts, encoded, hiss

CLIP = (bursts(5), RATE)


def both_ways(dictated, audio, *scripts, **options):
    """The segments, which are the same whole and streamed."""
    dictated.say(*scripts)
    results = list(dictated.llm.transcribe_async(audio, streaming=True, **options))
    dictated.say(*scripts)
    whole = dictated.llm.transcribe(audio, **options)
    assert results[-1] == whole and [one.finished for one in results].count(True) == 1
    assert "".join(one.text_diff for one in results) == whole.text == "".join(s.text for s in whole.segments).strip()
    return [(segment.start, segment.end, segment.text) for segment in whole.segments]


def test_segments_and_characters_that_span_tokens(dictated):
    script = [0.2, " naïve 日本", 2, 2.5, " 🙂 ok", 5.8]
    assert both_ways(dictated, CLIP, script) == [(0.2, 2, " naïve 日本"), (2.5, 5, " 🙂 ok")]
    assert both_ways(dictated, CLIP, [" all of it"], timestamps=False) == [(0, 5, " all of it")]
    assert both_ways(dictated, CLIP, [0, " real", 5, 5.2, " in the padding", 6]) == [(0, 5, " real")]


def test_a_segment_on_a_cut_is_heard_again_whole(dictated):
    scripts = [[0, " one", 3.5, 3.5, " tw", 6], [0, " two", 4, 4, " thr"], [0, " three", 2]]
    (_, _, one), (second, _, two), (third, _, three) = both_ways(dictated, (bursts(10), RATE), *scripts)
    assert (one, two, three) == (" one", " two", " three")
    assert second == pytest.approx(3.5, abs=0.3) and third == pytest.approx(7.5, abs=0.6)


def test_what_the_model_leaves_out_or_has_no_tokens_for_is_heard_again(dictated):
    for first in ([0, " one", 2, 2], [0, " one two three four", 2, 2, " and so on and on and o", None]):
        segments = both_ways(dictated, CLIP, first, [0, " end", 2], max_tokens=20)
        assert [text for *_, text in segments] == [first[1], " end"]
    dictated.say([" one two three four five"])
    assert dictated.llm.transcribe(CLIP, timestamps=False, max_tokens=4).segments[0].truncated


def test_a_loop_is_tried_again_from_where_it_began(dictated):
    looping = [0, " I saw" + " a cat" * 14, 4]
    assert both_ways(dictated, CLIP, looping, [" run", 3]) == [(0, 3, " I saw a cat run")]
    (first, _), (second, params) = dictated.requests
    assert params.temperature > 0 and dictated.llm.tokenizer.decode(second[len(first) + 3 :]) == " I saw a cat"
    assert both_ways(dictated, CLIP, looping, [" a cat" * 14, 4]) == [(0, 5, " I saw a cat")]
    assert len(dictated.requests) == 6
    assert both_ways(dictated, CLIP, looping, guard_loops=False) == [(0, 4, looping[1])]
    assert both_ways(dictated, CLIP, [0, " no" * 5, 4]) == [(0, 4, " no" * 5)]


def test_repeated_segments_are_heard_again_and_stay_if_they_are_real(dictated):
    def repeats(count):
        return [item for n in range(count) for item in (n * 0.8, " Thank you all.", n * 0.8 + 0.8)]

    texts = [text for *_, text in both_ways(dictated, CLIP, repeats(6), [0, " Now", 3])]
    assert texts == [" Thank you all.", " Now"]
    assert len(both_ways(dictated, CLIP, repeats(4), repeats(3))) == 4


def test_what_stands_is_never_taken_back():
    alphabet, rng, loops = Alphabet(9, 20, 19, 18, (), (), None), random.Random(0), 0
    for _ in range(300):
        tokens, time, phrase = [], 20, []
        while len(tokens) < 70:
            phrase = phrase if phrase and rng.random() < 0.7 else rng.choices(range(9), k=rng.randint(1, 5))
            tokens += [time, *phrase * rng.choice((1, 1, 1, 2, 12)), time := time + rng.randint(1, 4)]
        tokens = tokens[: rng.randint(1, 70)]
        tokens += [9] * (len(tokens) < 70)
        reader, before = Reader(alphabet, 1.0, rng.choice((9, 30)), rng.random() < 0.7, True, True, 70), []
        for count in range(len(tokens) + 1):
            reading = reader.read(tokens[:count], count == len(tokens))
            said = [token for span in reading.spans for token in tokens[span.first : span.stop] if token < 9]
            assert said[: len(before)] == before
            before = said
            if reading.final:
                break
        assert reading.final and reading == reader.read(tokens, True)
        loops += reading.looped
    assert 30 < loops < 270


def test_silence_noise_and_nothing_never_reach_the_model(dictated):
    dictated.say([0, " Thank you.", 2])
    for samples in (np.zeros(0), np.zeros(7), np.zeros(20 * RATE), np.full(RATE, 0.3), hiss(9), hiss(1, 1e-5)):
        result = dictated.llm.transcribe(samples, sample_rate=RATE)
        assert result == Transcript(duration=round(len(samples) / RATE, 3), finish_reason="stop")
    assert not dictated.requests


def test_where_the_model_expects_no_speech_only_sure_text_stands(dictated):
    assert both_ways(dictated, CLIP, [0, " you", 2], no_speech_threshold=0) == [(0, 2, " you")]
    assert both_ways(dictated, CLIP, [0, " you" * 40, 2], no_speech_threshold=0) == []
    dictated.script = None  # its own words are all unlikely
    assert dictated.llm.transcribe(CLIP, max_tokens=9, timestamps=False).text
    assert not dictated.llm.transcribe(CLIP, max_tokens=9, timestamps=False, no_speech_threshold=0).text


def test_speech_in_noise_is_not_dropped_for_being_less_sure_than_a_stock_phrase(dictated, monkeypatch):
    class Unsure(list):
        def __getitem__(self, index):
            return [[-0.7, 0]] * len(list.__getitem__(self, index)) if isinstance(index, slice) else [-0.7, 0]

    monkeypatch.setattr(listening, "ScriptedParams", lambda **fields: ScriptedParams(**fields, scores=Unsure()))
    sentence = " the morning train was late again, so we walked"
    assert both_ways(dictated, CLIP, [0, sentence, 4]) == [(0, 4, sentence)]
    assert both_ways(dictated, CLIP, [0, " Thank you.", 4]) == []


def test_a_prompt_stays_text_and_keeps_its_end(dictated):
    dictated.llm.tokenizer.add_tokens(["<|mark|>"], special_tokens=True)
    dictated.say([0, " ok", 2])
    dictated.llm.transcribe(CLIP, "French", prompt="x " * 999 + "<|mark|> y", task="translate")
    [(ids, params)], speech = dictated.requests, read_speech_format(ModelSource(dictated.folder))
    assert ids[0] == speech.previous and len(ids) == 225 and max(ids[1:-1]) < speech.alphabet.end
    assert dictated.llm.tokenizer.decode(ids[1:-1]).endswith(" x <|mark|> y")
    assert [ids.start for ids in params.script.opening] == [speech.languages["fr"], speech.tasks["translate"]]


def test_a_bad_recording_loses_no_other(dictated):
    dictated.say([0, " ok", 2])
    with pytest.raises(AudioError, match=r"Audio 1: The file is not audio.* 2 of 4 failed") as caught:
        dictated.llm.transcribe([CLIP, b"text", (np.full(RATE, np.nan), RATE), encoded(CLIP[0])])
    first, _, not_finite, last = caught.value.results
    assert first.text == last.text == "ok" and "NaN" in str(not_finite)
    for options, message in [
        ({"language": "frnch"}, "Did you mean 'french'"),
        ({"timestamp": False}, "Did you mean 'timestamps'"),
        ({"temperature": float("nan")}, "temperature"),
        ({"prompt": "\ud800"}, "Unicode"),
    ]:
        with pytest.raises(OptionError, match=message):
            dictated.llm.transcribe(CLIP, **options)


def test_cancelling_dropping_and_waiting(dictated):
    dictated.say([0, " ok", 4])
    audio = (np.tile(bursts(6), 500), RATE)
    handle = dictated.llm.transcribe_async(audio, streaming=True)
    with pytest.raises(TimeoutError):
        handle.result(0)
    assert next(handle).text.startswith("o")
    handle.abort()
    handle.abort()
    assert [result.finish_reason for result in handle][-1] == handle.result(PATIENCE_S).finish_reason == "cancelled"

    async def half_read():
        async for _ in dictated.llm.transcribe_async(audio, streaming=True):
            break
        return await dictated.llm.transcribe_async(CLIP)

    assert asyncio.run(half_read()).text == "ok"
    eventually(lambda: not any(thread.name == "autodeploy-audio" for thread in threading.enumerate()))
    assert len(dictated.requests) < 100


def test_work_that_ends_before_its_handle_exists_is_still_delivered():
    done, failed = Progress(None), Progress(None)
    done.publish(Transcript("all"))
    done.end("stop")
    failed.end("stop", AudioError("not audio"))
    assert [one.text_diff for one in TranscriptionHandle(done, True, lambda: None)] == ["all"]
    with pytest.raises(AudioError):
        list(TranscriptionHandle(failed, False, lambda: None))


def test_an_abandoned_file_is_closed_without_the_collector(dictated, tmp_path):
    dictated.say([0, " ok", 4])
    (path := tmp_path / "long.wav").write_bytes(encoded(np.tile(bursts(6), 20)))
    dictated.going.clear()

    def is_open():
        return any(file.path == str(path) for file in psutil.Process().open_files())

    gc.disable()
    try:
        handle = dictated.llm.transcribe_async(path)
        eventually(is_open)
        handle.abort()
        eventually(lambda: not is_open())
    finally:
        gc.enable()


def test_pipes_that_stall_hold_up_neither_other_recordings_nor_the_exit(dictated):
    dictated.say([0, " ok", 4])
    readers, closed = [], threading.Event()

    class Pipe:
        def read(self, size):
            readers.append(threading.current_thread())
            closed.wait(PATIENCE_S)
            return b""

    handles = [dictated.llm.transcribe_async(Pipe()) for _ in range(33)]  # more than a pool ever has threads
    try:
        eventually(lambda: len(readers) == len(handles))
        assert all(thread.daemon for thread in readers)
        assert dictated.llm.transcribe(CLIP, "auto").text == "ok"
        handles[0].abort()
        assert handles[0].result(PATIENCE_S).finish_reason == "cancelled"
    finally:
        closed.set()
    with pytest.raises(AudioError, match="cannot come from a pipe"):
        handles[1].result(PATIENCE_S)


def test_long_audio_runs_side_by_side_in_order_and_is_read_only_so_far_ahead(dictated):
    dictated.say([0, " slow and long", 4], [0, " ok", 4])
    dictated.going.clear()
    file = io.BytesIO(encoded(np.tile(np.pad(bursts(4.5), (0, RATE)), 3 * LOOKAHEAD)))
    handle = dictated.llm.transcribe_async(file, "en")
    eventually(lambda: len(dictated.requests) == LOOKAHEAD)
    with pytest.raises(TimeoutError):
        handle.result(0.2)
    assert len(dictated.requests) == LOOKAHEAD and file.tell() < len(file.getbuffer()) / 2
    dictated.going.set()
    result = handle.result(PATIENCE_S)
    assert result.text == "slow and long" + " ok" * (3 * LOOKAHEAD - 1)
    assert [one.start for one in result.segments] == pytest.approx(np.arange(3 * LOOKAHEAD) * 5.5, abs=0.8)


def test_an_engine_that_ends_fails_its_transcriptions_and_is_collected(dictated):
    llm = start(dictated.folder, skip_loading_weights=True)
    handle = llm.transcribe_async((np.tile(bursts(6), 200), RATE))
    llm.shutdown()
    with pytest.raises(EngineError, match="shut down"):
        handle.result(PATIENCE_S)
    alive, llm, handle = weakref.ref(llm), None, None
    eventually(lambda: gc.collect() >= 0 and alive() is None)


def test_models_whose_audio_or_prompt_is_unknown_are_refused(dictated, llama_folder, tmp_path):
    with pytest.raises(OptionError, match="does not take audio"):
        read_speech_format(ModelSource(llama_folder))
    for index, (name, changes, kind, message) in enumerate(
        [
            ("preprocessor_config", {"feature_extractor_type": "Other"}, UnsupportedModelError, "from Other"),
            ("preprocessor_config", {"dither": 0.1}, UnsupportedModelError, "dither"),
            ("preprocessor_config", {"feature_size": 7}, ModelLoadError, "7 bins"),
            ("generation_config", {"lang_to_id": None}, UnsupportedModelError, "lang_to_id"),
            ("generation_config", {"no_timestamps_token_id": 3}, ModelLoadError, "order"),
        ]
    ):
        edit_json((folder := shutil.copytree(dictated.folder, tmp_path / str(index))) / f"{name}.json", **changes)
        with pytest.raises(kind, match=message):
            read_speech_format(ModelSource(folder))


@pytest.mark.slow
def test_a_model_that_knows_only_english(dictated, tmp_path):
    folder = shutil.copytree(dictated.folder, tmp_path / "english")
    edit_json(folder / "generation_config.json", is_multilingual=False, lang_to_id=None, task_to_id=None)
    with start(folder, skip_loading_weights=True) as llm:
        for timestamps in (True, False):
            result = llm.transcribe(CLIP, timestamps=timestamps, max_tokens=6, no_speech_threshold=None)
            assert result.text and (result.language, result.language_probability) == ("en", None)
        for options in ({"language": "fr"}, {"task": "translate"}):
            with pytest.raises(OptionError, match="only English"):
                llm.transcribe(CLIP, **options)


def test_subtitles_keep_their_text_as_text():
    segments = [Segment(0, 1.9996, " a\n\n---> <b> & c", [], 0, 0, 0), Segment(3599.5, 3661.25, " d", [], 0, 0, 0)]
    result = Transcript(segments=segments)
    srt = "1\n00:00:00,000 --> 00:00:02,000\na -> <b> & c\n\n2\n00:59:59,500 --> 01:01:01,250\nd\n\n"
    assert result.format("srt") == srt
    assert result.format("vtt").startswith("WEBVTT\n\n00:00:00.000 --> 00:00:02.000\na ---&gt; &lt;b&gt; &amp; c\n\n")


def test_the_command_does_every_file_that_it_can(dictated, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("autodeploy.llm.LLM", lambda *given, **options: contextlib.nullcontext(dictated.llm))
    dictated.say([0, " café", 2])
    for name, data in {"a.wav": encoded(CLIP[0]), "b.flac": encoded(CLIP[0], "flac", "flac"), "c.mp3": b"no"}.items():
        (tmp_path / name).write_bytes(data)

    def run(*arguments):
        with pytest.raises(SystemExit) as caught:
            main(["transcribe", "model", *arguments])
        return caught.value.code, *capsys.readouterr()

    assert run("a.wav") == (0, "café\n", "")
    code, out, err = run("a.wav", "c.mp3", "none.wav", "b.flac")
    assert (code, out) == (1, "a.wav: café\nb.flac: café\n")
    assert "c.mp3: The file is not audio" in err and "none.wav: There is no such file" in err
    lines = [json.loads(line) for line in run("a.wav", "b.flac", "--format", "json")[1].splitlines()]
    assert [(line["file"], line["segments"][0]["end"]) for line in lines] == [("a.wav", 2), ("b.flac", 2)]
    assert run("a.wav", "c.mp3", "b.flac", "--format", "vtt", "--output-dir", "out")[:2] == (1, "")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["a.vtt", "b.vtt"]
    assert "--output-dir" in run("a.wav", "b.flac", "--format", "srt")[0]
    assert "both be written" in run("a.wav", "a.flac", "--output-dir", "out")[0]
