import pytest

from support.engines import start
from support.servers import Borrowed, Running, chat_model, chat_tokenizer


@pytest.fixture(scope="session")
def model():
    return chat_model()


@pytest.fixture(scope="module")
def llm(model):
    with start(model, tokenizer=chat_tokenizer()) as llm:
        yield llm


@pytest.fixture(scope="module")
def shared_server(llm):
    with Running(Borrowed(llm)) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.llm.processor = None
    shared_server.assert_drains()
