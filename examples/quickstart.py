"""Generate, chat and stream: python examples/quickstart.py [MODEL]"""

import sys

from autodeploy import LLM, SamplingParams

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
prompts = ["Hello, my name is", "The capital of France is", "The future of AI is"]

with LLM(model) as llm:
    for result in llm.generate(prompts, SamplingParams(temperature=0.8, top_p=0.95)):
        print(f"{result.prompt!r} -> {result.outputs[0].text!r}")

    if llm.tokenizer.chat_template:
        print(llm.chat([{"role": "user", "content": "Name three rivers."}]).outputs[0].text)

    for result in llm.generate_async("Once upon a time", streaming=True):
        print(result.outputs[0].text_diff, end="", flush=True)
    print()
