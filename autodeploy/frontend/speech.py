"""What a speech model's own files say about its features and its prompt."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autodeploy.errors import ModelLoadError, OptionError, UnsupportedModelError, first_line, unknown_name
from autodeploy.frontend.hub import local_folder
from autodeploy.frontend.info import ModelSource
from autodeploy.runtime.scripts import Alphabet
from autodeploy.weights.checkpoint import read_json

_EXTRACTOR = "WhisperFeatureExtractor"
_DEFAULTS = {"feature_size": 80, "sampling_rate": 16000, "hop_length": 160, "chunk_length": 30, "n_fft": 400}


@dataclass(frozen=True)
class Spectrum:
    """Log-mel features of a window of fixed length."""

    num_bins: int
    sample_rate: int
    hop: int
    window_s: int
    fft_size: int

    @property
    def window(self) -> int:
        return self.window_s * self.sample_rate


@dataclass(frozen=True)
class SpeechFormat:
    spectrum: Spectrum
    alphabet: Alphabet
    timestamp_s: float
    start: int
    """The first token of a transcript's opening."""
    previous: int | None
    """The token before a prompt's text."""
    languages: dict[str, int]
    """By code. Empty for a model that knows only English."""
    tasks: dict[str, int]
    default_language: str | None

    def language_code(self, name: str) -> str:
        """Of a code such as `fr` or `fr-CA`, or of a name in English."""
        known, code = self.languages or ["en"], name.strip("<|>").lower().replace("_", "-").partition("-")[0]
        if code in known:
            return code
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        if (code := TO_LANGUAGE_CODE.get(code, code)) not in known:
            if not self.languages:
                raise OptionError(f"This model knows only English, not {name!r:.60}. Use a multilingual one.")
            raise unknown_name("language", name[:60], [*known, *(n for n, c in TO_LANGUAGE_CODE.items() if c in known)])
        return code


def read_speech_format(source: ModelSource) -> SpeechFormat:
    """Raises the reason if the model does not transcribe in a way that we know."""
    loaded = None if source.folder else source.model
    config = (loaded.config.to_dict() if loaded else _read(source.folder, "config.json")) | source.model_kwargs
    if not config.get("is_encoder_decoder", "num_mel_bins" in config):
        raise OptionError("This model does not take audio. Use a speech model, such as openai/whisper-tiny.")
    folder = source.folder or local_folder(source.model.name_or_path)
    features = _read(folder, "processor_config.json").get("feature_extractor")
    features = features or _read(folder, "preprocessor_config.json")
    if (kind := features.get("feature_extractor_type")) is None:
        raise OptionError("This model does not take audio, or its folder lacks preprocessor_config.json.")
    if kind != _EXTRACTOR:
        raise UnsupportedModelError(f"This model's features come from {kind}. Only {_EXTRACTOR}'s are supported.")
    for name, only in (("dither", 0), ("padding_value", 0), ("padding_side", "right"), ("do_normalize", False)):
        if features.get(name, only) != only:
            raise UnsupportedModelError(f"This model's features have {name}={features[name]!r}, not {only!r}.")
    generation = loaded.generation_config.to_dict() if loaded else _read(folder, "generation_config.json")
    try:
        return _format({key: value for key, value in generation.items() if value is not None}, config, features)
    except KeyError as error:
        raise UnsupportedModelError(
            f"This model's config or generation config has no {error}, so the form of its prompt is unknown. "
            "For a fine-tuned Whisper, copy generation_config.json from the model that it came from."
        ) from None
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise ModelLoadError(f"This model's speech settings cannot be used: {first_line(error)}") from None


def _read(folder: Path | None, name: str) -> dict[str, Any]:
    return read_json(folder / name) if folder and (folder / name).is_file() else {}


def _format(generation: dict[str, Any], config: dict[str, Any], features: dict[str, Any]) -> SpeechFormat:
    spectrum = Spectrum(*(int(features.get(name, default)) for name, default in _DEFAULTS.items()))
    if spectrum.num_bins != config["num_mel_bins"]:
        raise ValueError(f"its features have {spectrum.num_bins} bins, but its encoder takes {config['num_mel_bins']}.")
    end, no_timestamps = generation["eos_token_id"], generation["no_timestamps_token_id"]
    end = end[0] if isinstance(end, list) and len(end) == 1 else end
    suppressed = [tuple(generation.get(name, ())) for name in ("suppress_tokens", "begin_suppress_tokens")]
    latest = generation.get("max_initial_timestamp_index")
    alphabet = Alphabet(end, no_timestamps + 1, no_timestamps, no_timestamps - 1, *suppressed, latest)  # type: ignore[call-arg, arg-type]
    start, previous = generation["decoder_start_token_id"], generation.get("prev_sot_token_id")
    languages, tasks = {}, {}
    if generation["is_multilingual"]:
        languages = {name.strip("<|>"): token for name, token in generation["lang_to_id"].items()}
        tasks = {task: generation["task_to_id"][task] for task in ("transcribe", "translate")}
        if max(languages.values()) - min(languages.values()) >= len(set(languages.values())):
            raise ValueError("its language tokens are not consecutive.")
    marks = [start, previous or start, *languages.values(), *tasks.values()]
    if not all(end < mark < no_timestamps < config["vocab_size"] - 1 for mark in marks):
        raise ValueError("its token ids are not in the order text, end, marks, timestamps.")
    if not all(0 <= token < config["vocab_size"] for tokens in suppressed for token in tokens):
        raise ValueError("it suppresses a token that is not in its vocabulary.")
    fields = (spectrum, alphabet, spectrum.window_s / config["max_source_positions"], start, previous, languages, tasks)
    forced = dict(generation.get("forced_decoder_ids", ())).get(1)
    default = next((code for code, token in languages.items() if token == forced), None)
    if name := generation.get("language"):
        default = SpeechFormat(*fields, None).language_code(name)
    return SpeechFormat(*fields, default if languages else "en")
