"""Fixtures for tests that run sandboxes."""

import re

import pytest

from megak3.errors import ConfigError
from megak3.sandbox import Bubblewrap, Limits
from tests.e2b_mock import Server


@pytest.fixture
def local():
    """Makes the local backend."""
    try:
        Bubblewrap().check()
    except ConfigError as error:
        # Only what the machine lacks: a fault of the backend's own must fail.
        if re.search(
            "no bwrap|Linux 5|namespace|uid map|not permitted|Unknown option", str(error).split(";")[0]
        ):
            pytest.skip(str(error))
        raise
    return lambda **limits: Bubblewrap(Limits(**limits))


@pytest.fixture
def server(local, monkeypatch):
    pytest.importorskip("e2b")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.delenv("E2B_API_KEY", raising=False)
    yield (server := Server())
    server.stop()


@pytest.fixture(params=["local", "e2b"])
def backend(request, local):
    """Makes each backend."""
    if request.param == "local":
        return local
    server = request.getfixturevalue("server")
    return lambda **limits: server.backend(Limits(**limits))
