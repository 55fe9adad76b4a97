"""From files and arrays to samples, and from samples to features."""

import io
import socket
import struct

import numpy as np
import pytest
import torch
from transformers import WhisperFeatureExtractor

from autodeploy import AudioError, OptionError
from autodeploy.audio.features import Features
from autodeploy.audio.pauses import cut, sound_of
from autodeploy.audio.sources import blocks_of
from autodeploy.frontend.speech import Spectrum
from support.speech import RATE, bursts, encoded, hiss, samples_of


def tone(rate=RATE, seconds=1, hertz=440):
    return np.float32(0.5 * np.sin(2 * np.pi * hertz * np.arange(rate * seconds) / rate))


def wav(channels, rate, chunk=b""):
    data, count = np.int16(channels.T * 32767).tobytes(), len(channels)
    body = b"WAVEfmt " + struct.pack("<IHHIIHH", 16, 1, count, rate, 2 * count * rate, 2 * count, 16) + chunk
    return b"RIFF" + struct.pack("<I", len(body) + 8 + len(data)) + body + b"data" + struct.pack("<I", len(data)) + data


def assert_is_tone(samples, least=0.45, slack=0.01):
    assert samples.dtype == np.float32 and len(samples) == pytest.approx(RATE, rel=slack)
    middle = samples[RATE // 4 : 3 * RATE // 4]
    levels = np.abs(np.fft.rfft(middle)) * 2 / len(middle)
    assert levels.argmax() * 2 == 440 and least < levels.max() < 0.55 and np.delete(levels, 220).max() < 0.02


@pytest.mark.parametrize(
    ("container", "codec", "rate"),
    [
        *(("wav", f"pcm_{kind}", 44100) for kind in ("u8", "s16le", "s24le", "s32le", "f32le", "f64le")),
        ("wav", "pcm_mulaw", 8000),
        ("aiff", "pcm_s16be", 96000),
        ("flac", "flac", 22050),
        ("mp3", "libmp3lame", 44100),
        ("mp4", "aac", 48000),
        ("adts", "aac", 32000),
        ("mpegts", "aac", 48000),
        ("ogg", "libopus", 48000),
        ("webm", "libopus", 48000),
    ],
)
def test_any_ordinary_file(container, codec, rate):
    assert_is_tone(samples_of(encoded(np.stack([tone()] * 2), container, codec, rate, "stereo")), slack=0.1)


@pytest.mark.parametrize("count", [2, 3, 6, 9, 16])
def test_any_channel_may_have_the_sound(count):
    for live in (0, count // 2, count - 1):
        channels = np.eye(count)[live, :, None] * tone(11025)
        for audio in (wav(channels, 11025), (channels, 11025), (channels.T, 11025)):
            assert_is_tone(samples_of(audio), least=0.45 / count)


def test_channels_in_opposite_phase_do_not_cancel():
    assert_is_tone(samples_of(wav(np.stack([tone(), -tone()]), RATE)))


def test_arrays_of_any_type_and_files_of_any_kind(tmp_path):
    x = tone()
    arrays = [np.float64(x), np.float16(x), np.int16(x * 2**15), np.int32(x * 2**31), np.uint8(x * 128 + 128)]
    (path := tmp_path / "http:é 1.mp3").write_bytes(data := wav(x[None], RATE))
    tagged = wav(x[None], RATE, b"LIST" + struct.pack("<I", 16) + b"INFOINAM\x04\0\0\0\xe9t\xe9\0")  # not UTF-8
    for audio in (
        *((array, RATE) for array in (*arrays, torch.tensor(x).bfloat16(), x.tolist(), x[:, None])),
        {"array": tone(48000), "sampling_rate": 48000.0},
        *(path, str(path), bytearray(data), io.BytesIO(data), piped(data), tagged),
    ):
        assert_is_tone(samples_of(audio))
    assert not len(samples_of(wav(np.empty((1, 0)), 8000))) and not len(samples_of((np.empty(0), 8000)))


def test_a_file_that_changes_its_form_on_the_way():
    data = encoded(tone(), "adts", "aac", 22050) + encoded(np.stack([tone()] * 2), "adts", "aac", 44100, "stereo")
    samples = samples_of(data)
    assert len(samples) == pytest.approx(2 * RATE, rel=0.1)
    assert_is_tone(samples[-RATE:])


def damaged(container, codec, every):
    data = bytearray(encoded(hiss(20), container, codec))
    data[9000:-6000:every] = bytes(len(data[9000:-6000:every]))
    return data


def test_what_is_lost_in_a_file_does_not_shift_the_rest():
    for container, codec in (("flac", "flac"), ("ogg", "libopus")):
        assert len(samples_of(damaged(container, codec, 30011))) / RATE == pytest.approx(20, abs=0.11)


def test_a_broadcast_with_an_empty_stretch_is_read_to_its_end():
    data = encoded(hiss(4), "mpegts", "aac")
    half = len(data) // 376 * 188
    for audio in (data + bytes(200_000), data[:half] + bytes(188 * 1000) + data[half:]):
        assert len(samples_of(audio)) == len(samples_of(data))


@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts"])
def test_times_count_from_the_start_of_the_picture(container):
    av = pytest.importorskip("av")
    with av.open(data := io.BytesIO(), "w", format=container) as file:
        picture, sound = file.add_stream("mpeg4", rate=5), file.add_stream("aac", rate=RATE, layout="mono")
        for index in range(15):
            frame = av.VideoFrame(32, 32, "yuv420p")
            frame.pts = 5 + index
            file.mux(picture.encode(frame))
        frame = av.AudioFrame.from_ndarray(tone()[None], format="flt", layout="mono")
        frame.sample_rate, frame.pts = RATE, 3 * RATE
        file.mux([*sound.encode(frame), *sound.encode(None), *picture.encode(None)])
    assert (samples_of(data.getvalue()) > 0.2).argmax() / RATE == pytest.approx(2, abs=0.1)


def test_what_is_not_audio_is_refused(tmp_path):
    for audio, message in [
        (b"", "not audio"),
        (b"Dear diary\n" * 99, "not audio"),
        (b"RIFF\xff\xff\xff\xffWAVEfmt ", "not audio"),
        (damaged("mp4", "aac", 997), "damaged"),
        (wav(tone()[None], 1), "at 1 Hz"),
        (tmp_path / "none.wav", "No such file"),
        (tmp_path, "directory"),
    ]:
        with pytest.raises(AudioError, match=message):
            samples_of(audio)
    for audio, message in [
        (tone(), "needs its rate"),
        ((tone(), 0), "sample_rate"),
        ((b"x", RATE), "own sample rate"),
        (([1, 2], RATE), "64-bit"),
        ((np.zeros((99, 99)), RATE), "channels"),
        (None, "not None"),
    ]:
        with pytest.raises(OptionError, match=message):
            samples_of(audio)


def test_the_duration_is_bounded_whatever_the_header_says():
    for audio in (encoded(tone(seconds=3)), encoded(tone(seconds=3), "adts", "aac"), (tone(seconds=3), RATE)):
        with pytest.raises(AudioError, match="limit of 2 s"):
            list(blocks_of(audio, None, RATE, 2))
    with pytest.raises(AudioError, match="limit of 20 s"):  # at once, where the header is sure
        next(blocks_of(wav(np.zeros((1, 30 * RATE)), RATE), None, RATE, 20))


def test_a_duration_that_is_only_a_guess_refuses_nothing():
    av = pytest.importorskip("av")
    data = encoded(np.zeros(6 * RATE), "adts", "aac") + encoded(hiss(4), "adts", "aac")
    with av.open(io.BytesIO(data)) as file:
        assert file.duration / av.time_base > 20
    assert sum(map(len, blocks_of(data, None, RATE, 12))) / RATE == pytest.approx(10, abs=0.3)


def test_a_playlist_opens_no_other_file_or_address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (other := tmp_path / "other.ts").write_bytes(encoded(tone(), "mpegts", "aac"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/other.ts"
        for target in (other.name, other, url):
            hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n"
            for name, text in (("a.m3u8", hls), ("a.ffconcat", f"ffconcat version 1.0\nfile {target}\n")):
                (tmp_path / name).write_text(text)
                for audio in (text.encode(), name):
                    with pytest.raises(AudioError, match="not audio"):
                        samples_of(audio)
        with pytest.raises(AudioError, match="No such file"):
            samples_of(url)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("bins", [80, 128])
def test_features_equal_those_of_transformers(bins, device):
    windows = [bursts(30), hiss(2.5, 0.001), tone() + hiss(1, 0.01)]
    expected = WhisperFeatureExtractor(bins)(windows, sampling_rate=RATE, return_tensors="pt").input_features
    features = Features(Spectrum(bins, RATE, 160, 30, 400), torch.device(device)).compute(windows)
    torch.testing.assert_close(features.cpu(), expected, rtol=0, atol=1e-4)


def test_long_audio_is_cut_in_pauses_and_only_there_counts_as_clean():
    samples = bursts(100)
    for start_s, length_s in ((20, 0.6), (26, 0.3), (29, 0.1), (45, 0.3)):
        samples[int(start_s * RATE) : int((start_s + length_s) * RATE)] *= 0.01
    for size in (RATE, 77_777, len(samples)):
        pieces = list(cut((samples[at : at + size] for at in range(0, len(samples), size)), 30 * RATE, RATE))
        assert np.array_equal(np.concatenate([piece.samples for piece in pieces]), samples)
        assert [piece.offset / RATE for piece in pieces] == pytest.approx([0, 20.4, 45.15, 75.15], abs=0.1)
        assert [piece.ends_clean for piece in pieces] == [True, True, False, True]


def test_a_distant_voice_is_not_taken_for_a_pause():
    samples = bursts(40)
    samples[18 * RATE :] *= 0.03
    samples[24 * RATE : 25 * RATE] *= 0.01
    _, second = cut([samples], 30 * RATE, RATE)
    assert 24 < second.offset / RATE < 25


def test_speech_of_an_even_volume_is_spared_the_transform(monkeypatch):
    monkeypatch.delattr(np.fft, "rfft")
    assert sound_of(tone(seconds=30, hertz=150) + bursts(30), RATE, True)


def test_hiss_and_hum_are_steady_unless_something_speaks_under_them():
    hum = tone(seconds=30, hertz=50)
    assert not any(
        sound_of(x, RATE, True) for x in (hiss(30), hiss(1, 0.001), hum, hum + hiss(30, 0.01), tone(seconds=5))
    )
    assert all(sound_of(x, RATE, True) for x in (bursts(5), hum + bursts(30) / 30, bursts(30) * 2 + hiss(30)))


def piped(data):
    """It cannot seek, and its reads come up short."""
    file = io.BytesIO(data)
    return type("Pipe", (), {"read": lambda self, size: file.read(min(size, 999))})()


def with_sizes(data, whole, samples):
    return data[:4] + struct.pack("<I", whole) + data[8:40] + struct.pack("<I", samples) + data[44:]


@pytest.mark.parametrize("given", [bytes, piped])
def test_a_wav_gives_all_its_samples_and_no_tag_whatever_its_header_says(given):
    one, two, chunk = wav(tone()[None], RATE), wav(tone(seconds=2)[None], RATE), b"iXML" + struct.pack("<I", 5001)
    for data in (
        *(with_sizes(two, size + 36, size) for size in (0, 1001, 2 * RATE, 2**31)),
        with_sizes(two, len(two) - 8, 2 * RATE),
        with_sizes(two, len(two) + 5002, 4 * RATE) + chunk + b"a" * 5002,
        with_sizes(two, len(two) + 4994, 4 * RATE) + chunk + b"a" * 5002,  # 8 bytes too few
        with_sizes(two, len(two) + 5002, 4 * RATE) + b"(c) " + chunk[4:] + b"a" * 5002,
        with_sizes(two, len(two) + 10010, 4 * RATE) + 2 * (chunk + b"a" * 5001),  # not padded to an even size
        two + b"ID3" + b"a" * 5000,
        with_sizes(two, len(two) + 5006, 4 * RATE) + bytes(4) + chunk + b"a" * 5002,
        two + bytes(3) + b"ID3" + b"a" * 5000,
        one + one,
    ):
        np.testing.assert_allclose(samples_of(given(data)), tone(seconds=2), atol=1e-4)
    spelling = with_sizes(wav(np.zeros((1, 0)), RATE), 2**32 - 1, 0) + b"AA" * RATE  # samples that spell a name
    assert len(samples_of(given(spelling))) == RATE
    with pytest.raises(AudioError, match="different formats"):
        samples_of(given(one + wav(tone()[None], 8000)))


def test_a_wav_may_have_its_format_after_its_samples():
    data = wav(tone()[None], RATE)
    np.testing.assert_allclose(samples_of(data[:12] + data[36:] + data[12:36]), tone(), atol=1e-4)
