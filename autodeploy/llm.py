"""The engine as users meet it."""

import dataclasses
import functools
import time
import weakref
from os import PathLike
from typing import TYPE_CHECKING, Any, Self

import torch

from autodeploy.audio.handle import TranscriptionHandle
from autodeploy.audio.transcriber import Transcriber
from autodeploy.compile.cache import compile_models
from autodeploy.compile.cache_dtype import with_cache_dtype
from autodeploy.compile.kernels import flashinfer_is_ready
from autodeploy.compile.model import CompiledModel
from autodeploy.compile.saved_tokenizer import SavedTokenizer, find_tokenizer
from autodeploy.errors import EngineError, OptionError
from autodeploy.frontend.hub import find_model
from autodeploy.frontend.info import ModelSource, open_weights
from autodeploy.frontend.isolation import default_modes
from autodeploy.options import Options
from autodeploy.progress import Phases, progress_bar
from autodeploy.prompts import Intake, is_single
from autodeploy.prompts.chat import Chat
from autodeploy.prompts.encoder import Sources
from autodeploy.runtime.engine import Engine, Stats
from autodeploy.runtime.handle import RequestHandle
from autodeploy.runtime.outputs import RequestOutput
from autodeploy.runtime.params import SamplingParams
from autodeploy.speculation import start_speculation
from autodeploy.startup import start_engine

if TYPE_CHECKING:
    from autodeploy.distributed.leader import Leader


class LLM:
    """Compiles `model`, a Hub id, a folder or a loaded transformers model, and starts an engine for it.

    Every method can be called from any thread. docs/api.md lists the options.
    """

    def __init__(self, model: Any, tokenizer: Any = None, **options: Any) -> None:
        started, chosen = time.perf_counter(), Options(tokenizer=tokenizer, **options)
        phases, is_name = Phases(chosen.verbose), isinstance(model, str | PathLike)
        leader = None
        with default_modes(chosen.device):
            if chosen.mesh.world_size > 1:
                from autodeploy.distributed.leader import lead_or_follow

                leader = lead_or_follow(model, chosen, phases)
            phases.say(f"Starting {model if is_name else type(model).__name__} on {chosen.where}")
            try:
                compiled = self._start(model, chosen, phases, leader)
            except BaseException:
                if leader:
                    leader.close()
                raise
        self._close = weakref.finalize(self, _close, self._engine, chosen.device, leader)

        length = self._engine.limits.max_seq_len
        sources = Sources(compiled.encoder_info, self._engine.limits) if compiled.encoder_info else None
        self.encoder = dataclasses.replace(sources.info, length=sources.max_length) if sources else None
        """What this engine's encoder takes, or None if the model has none."""
        self._intake = Intake(compiled.info, self._tokenizer, length, length < compiled.max_seq_len, sources)
        self.options = dataclasses.replace(chosen, dtype=compiled.info.dtype, max_seq_len=length)
        """The options in force, with every automatic choice filled in."""
        self.quantization = compiled.info.quantization or chosen.quantization
        """The checkpoint's own method, such as `gptq`, or else the option."""
        self.vocab_size = compiled.info.vocab_size
        self.startup_seconds = phases.seconds
        """By phase."""
        if self.encoder and self.encoder.unapplied:
            names = ", ".join(self.encoder.unapplied)
            phases.say(f"  Not applied from the generation config, so outputs may differ from transformers': {names}.")
        dtype = str(compiled.info.dtype).removeprefix("torch.")
        phases.say(
            f"Ready in {time.perf_counter() - started:.1f} s: {dtype}, {chosen.attn_backend}, {chosen.compile_backend}"
        )

    def _start(self, model: Any, chosen: Options, phases: Phases, leader: "Leader | None") -> CompiledModel:
        if isinstance(model, str | PathLike):
            with phases("Find the model's files"):
                model = find_model(model, chosen.revision, weights=not chosen.skip_loading_weights)
        kwargs = dict(chosen.model_kwargs)
        source = ModelSource(
            model, chosen.dtype, chosen.trust_remote_code, kwargs, chosen.skip_loading_weights, chosen.quantization
        )
        checkpoint = open_weights(source)
        settings = (chosen.max_seq_len, chosen.transforms, chosen.verify_passes, chosen.compile_cache, chosen.mesh)
        models = compile_models(source, checkpoint, phases, *settings)
        models = with_cache_dtype(models, chosen.kv_cache_config.dtype)
        self._tokenizer = None
        if not chosen.skip_tokenizer_init:  # after compiling, or a bad config would be blamed on the tokenizer
            with phases("Load the tokenizer"):
                self._tokenizer = find_tokenizer(source, chosen.tokenizer, chosen.compile_cache)
        self._transcriber = Transcriber(source, self._tokenizer, chosen.device)
        if chosen.may_add_flashinfer and not models[0].encoder_info and flashinfer_is_ready(models[0], chosen.device):
            chosen.attn_backend = "triton+flashinfer"
        speculation = start_speculation(models[0], self._tokenizer, chosen, phases)
        if leader:
            self._engine = leader.start(models, source, checkpoint, chosen, phases, speculation)
        else:
            self._engine = start_engine(models[0], checkpoint, chosen, phases, speculation)
        return models[0]

    @property
    def tokenizer(self) -> Any:
        """The transformers tokenizer, or None."""
        return self._tokenizer.whole if isinstance(self._tokenizer, SavedTokenizer) else self._tokenizer

    def generate(self, inputs: Any, sampling_params: Any = None, use_tqdm: bool = True) -> Any:
        """Complete a prompt, or a sequence of them: a `RequestOutput`, or a list in the same order.

        A prompt is text, token ids, or a dict with `prompt` or `prompt_token_ids`. `sampling_params` may be a list.
        With an encoder, the prompt is the encoder's, unless the dict has an `encoder_input` too.
        """
        single = is_single(inputs)
        handles = self._submit([inputs] if single else list(inputs), sampling_params, streaming=False)
        try:
            with progress_bar("Generating", len(handles), use_tqdm and self.options.verbose) as advance:
                results: list[RequestOutput | EngineError] = []
                for handle in handles:
                    try:
                        results.append(handle.result())
                    except EngineError as error:
                        results.append(error.with_traceback(None))  # its frames would keep the engine alive
                    advance(1)
        finally:
            for handle in handles:
                handle.abort()
        if failure := next((result for result in results if isinstance(result, EngineError)), None):
            raise _with_results(failure, results)
        return results[0] if single else results

    def generate_async(
        self, inputs: Any, sampling_params: SamplingParams | None = None, streaming: bool = False
    ) -> RequestHandle:
        """Submit one prompt, and return at once."""
        return self._submit([inputs], sampling_params, streaming)[0]

    def chat(self, messages: Any, sampling_params: Any = None, use_tqdm: bool = True, **template_options: Any) -> Any:
        """The assistant's reply to a conversation, or to each of a list of them. See `chat_prompt` for the options."""
        several = isinstance(messages, list | tuple) and bool(messages) and isinstance(messages[0], list | tuple)
        prompts = [self.chat_prompt(one, **template_options) for one in (messages if several else [messages])]
        return self.generate(prompts if several else prompts[0], sampling_params, use_tqdm)

    def chat_prompt(self, messages: Any, **template_options: Any) -> dict[str, Any]:
        """A conversation as a prompt. Options such as `tools` and `chat_template` go to `apply_chat_template`."""
        return self._chat.prompt(messages, template_options)

    @functools.cached_property
    def _chat(self) -> Chat:
        if self.tokenizer is None:
            raise OptionError("This engine has no tokenizer, so it cannot chat. Pass `tokenizer` to LLM.")
        return Chat(self.tokenizer, functools.partial(self._intake.encode, add_special_tokens=False))

    def transcribe(self, audio: Any, language: str | None = None, **options: Any) -> Any:
        """Speech to text: a `Transcript`, or for a list of recordings a list. docs/audio.md has the options.

        A recording is a path, a file's bytes, a binary file, or `(samples, rate)`.
        """
        return self._transcriber.transcribe(self, audio, {"language": language} | options)

    def transcribe_async(
        self, audio: Any, language: str | None = None, *, streaming: bool = False, **options: Any
    ) -> TranscriptionHandle:
        """Submit one recording, and return at once."""
        return self._transcriber.submit(self, [audio], streaming, {"language": language} | options)[0]

    def stats(self) -> Stats:
        return self._engine.stats()

    def check_health(self) -> None:
        """Raise `EngineError`, with the cause, if the engine has failed or been shut down."""
        self._engine.check_health()

    def shutdown(self) -> None:
        """Fail what is pending, and release the memory. Collection and interpreter exit do the same."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _submit(self, prompts: list[Any], params: Any, streaming: bool) -> list[RequestHandle]:
        """All or none: every prompt is checked before the first is submitted."""
        self._engine.check_health()
        shared = None if isinstance(params, list | tuple) else self._intake.check(params)
        if shared is None and len(params) != len(prompts):
            raise OptionError(f"There are {len(prompts)} prompts but {len(params)} sampling_params.")
        requests = []
        for index, prompt in enumerate(prompts):
            try:
                requests.append(self._intake.request(prompt, shared or self._intake.check(params[index]), streaming))
            except OptionError as error:
                raise OptionError(f"Prompt {index}: {error}" if len(prompts) > 1 else str(error)) from None
        handles = [RequestHandle(request, text, self._engine.cancel, self) for request, text in requests]
        self._engine.submit([request for request, _ in requests])
        return handles


def _with_results(first: EngineError, results: list[Any]) -> EngineError:
    error = EngineError(*first.args)  # not `first`, which would then refer to itself
    error.results, error.__cause__ = results, first.__cause__
    return error


def _close(engine: Engine, device: torch.device, leader: "Leader | None") -> None:
    engine.shutdown()
    if leader:
        leader.close(engine.ended_cleanly)
    if device.type == "cuda" and engine.ended_cleanly:
        torch.cuda.empty_cache()
