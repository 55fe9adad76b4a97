"""Runs in the Triton server's environment: `python triton_requests.py URL WAV` prints what the example models say."""

import json
import queue
import sys
import wave
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tritonclient.grpc as triton

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
from triton_client import stream, tensor

url, path = sys.argv[1:]
with wave.open(path) as file:
    samples = np.frombuffer(file.readframes(-1), np.int16).astype(np.float32) / 2**15


def text(**params):
    params = json.dumps({"max_tokens": 12} | params).encode()
    return "text", {"text_input": b"The capital of France is", "sampling_parameters": params}


def pieces(request, **more):
    try:
        return list(stream(url, request[0], **request[1] | more))
    except triton.InferenceServerException as error:
        return error.message()


def on_one_connection(request, count):
    """In a row, each with its last response's details."""
    responses, results = queue.SimpleQueue(), []
    with triton.InferenceServerClient(url) as client:
        client.start_stream(lambda result, error: responses.put(error or result))
        for _ in range(count):
            client.async_stream_infer(request[0], [tensor(*item) for item in ({"stream": True} | request[1]).items()])
            said = [responses.get(timeout=120)]
            while not said[-1].get_response().parameters["triton_final_response"].bool_param:
                said.append(responses.get(timeout=120))
            details = json.loads(said[-1].as_numpy("details")[0])
            results.append({"pieces": [one.as_numpy("text_output")[0].decode() for one in said], "details": details})
    return results


audio = "whisper", {"audio": Path(path).read_bytes()}
report = {}
for name, request in (("text", text()), ("audio", audio)):
    with ThreadPoolExecutor(3) as pool:
        at_once = list(pool.map(pieces, [request] * 3))
    report[name] = {"row": on_one_connection(request, 10), "at_once": at_once, "whole": pieces(request, stream=False)}
report["samples"] = pieces(("whisper", {"samples": samples, "transcription_parameters": b'{"sample_rate": 16000}'}))
report["choice"] = pieces(text(guided_decoding={"choice": [" Lyon"]}))
report["errors"] = [
    pieces(text(max_token=1)),
    pieces(text(), sampling_parameters=b"{"),
    pieces(text(), audio=b"x"),
    pieces(("text", audio[1])),
    pieces(("whisper", {"audio": path.encode()})),
]
# These fill the batch for an hour, unless they are cancelled.
endless = text(max_tokens=8000, ignore_eos=True, n=64)
abandoned = stream(url, endless[0], **endless[1])
next(abandoned)
abandoned.close()
report["after_cancel"] = on_one_connection(text(), 1)[0]["pieces"]
print(json.dumps(report))
