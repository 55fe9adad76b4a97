from importlib.util import find_spec

import pytest

from support.engines import eventually, start
from support.speech import WHISPER, Dictated

collect_ignore = [] if find_spec("openai") else ["test_server.py", "test_clients.py"]  # as on a bare GPU machine


@pytest.fixture(scope="module")
def shared_dictated(tmp_path_factory):
    dictated = Dictated(tmp_path_factory.mktemp("whisper"))
    with dictated.llm:
        yield dictated


@pytest.fixture
def dictated(shared_dictated):
    yield shared_dictated
    shared_dictated.script = None
    shared_dictated.going.set()
    eventually(lambda: not (stats := shared_dictated.llm.stats()).running + stats.waiting + stats.pages_in_use)


@pytest.fixture(scope="module")
def whisper():
    with start(WHISPER) as llm:
        yield llm
