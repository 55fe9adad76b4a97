"""Streams from the models in examples/triton, over gRPC. It needs `pip install 'tritonclient[grpc]'`.

python examples/triton_client.py localhost:8001 --text "The capital of France is" --audio speech.wav
"""

import argparse
import json
import queue
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tritonclient.grpc as triton


def tensor(name: str, value: bytes | bool | np.ndarray) -> triton.InferInput:
    kind = "BYTES" if isinstance(value, bytes) else "BOOL" if isinstance(value, bool) else "FP32"
    array = value if isinstance(value, np.ndarray) else np.array([value], object if kind == "BYTES" else bool)
    return triton.InferInput(name, list(array.shape), kind).set_data_from_numpy(array)


def stream(url: str, model: str, **inputs: bytes | bool | np.ndarray) -> Iterator[str]:
    """The pieces of the text. Leaving the loop early cancels the request."""
    responses: queue.SimpleQueue = queue.SimpleQueue()
    with triton.InferenceServerClient(url) as client:
        client.start_stream(lambda result, error: responses.put(error or result))
        ended = False
        try:
            client.async_stream_infer(model, [tensor(*item) for item in ({"stream": True} | inputs).items()])
            while not ended:
                if ended := isinstance(response := responses.get(), Exception):
                    raise response
                ended = response.get_response().parameters["triton_final_response"].bool_param
                yield response.as_numpy("text_output")[0].decode()
        finally:
            client.stop_stream(cancel_requests=not ended)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("url")
    parser.add_argument("--text")
    parser.add_argument("--audio", type=Path)
    given, streams = parser.parse_args(), []
    if given.text:
        params = json.dumps({"max_tokens": 32}).encode()
        streams.append(stream(given.url, "text", text_input=given.text.encode(), sampling_parameters=params))
    if given.audio:
        streams.append(stream(given.url, "whisper", audio=given.audio.read_bytes()))
    for pieces in streams:
        for piece in pieces:
            print(piece, end="", flush=True)
        print()
