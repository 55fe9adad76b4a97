"""`autodeploy MODEL`."""

from typing import Annotated, Any

from autodeploy.cli.engine_flags import Model, flag, with_engine_flags

_SAMPLE_PROMPT = "The capital of France is"
_ANY_VOCABULARY = 2**31


@with_engine_flags
def generate(
    model: Model,
    *,
    prompt: Annotated[list[str] | None, flag("prompt", "Text to complete. Repeat it for more.")] = None,
    chat: Annotated[bool, flag("chat", "Send each prompt as a user's message, through the chat template.")] = False,
    max_tokens: Annotated[int, flag("max_tokens", "The most tokens to generate.")] = 64,
    temperature: Annotated[float | None, flag("temperature", "Default: greedy.")] = None,
    top_k: Annotated[int | None, flag("top_k", "Sample from this many tokens.")] = None,
    top_p: Annotated[float | None, flag("top_p", "Sample from this much probability.")] = None,
    seed: Annotated[int | None, flag("seed", "Makes sampling repeatable.")] = None,
    options: dict[str, Any],
) -> None:
    """Compile a model, then generate text."""
    from autodeploy import LLM, SamplingParams

    params = SamplingParams(max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
    params.checked(_ANY_VOCABULARY)  # before the model is loaded
    texts = prompt or [_SAMPLE_PROMPT]
    with LLM(model, **options) as llm:
        prompts = [llm.chat_prompt([{"role": "user", "content": text}]) if chat else text for text in texts]
        handles = [llm.generate_async(one, params, streaming=True) for one in prompts]
        for index, (text, handle) in enumerate(zip(texts, handles, strict=True)):
            print("\n" * bool(index) + ("" if chat else text + "\n" * bool(llm.encoder)), end="")
            for result in handle:
                print(result.outputs[0].text_diff, end="", flush=True)
            print()
