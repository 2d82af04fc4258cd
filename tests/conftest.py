"""Fixtures that every Python test may use. Needs only the standard library, pytest and httpx."""

import os
from collections.abc import Generator, Iterator
from pathlib import Path

import pytest

from tests.support.server import CHAT_MODEL, Server, find_model, serve, write_dummy_model

LOG_TAIL_CHARACTERS = 8000


@pytest.fixture(scope="session")
def data_dir() -> Path:
    """Reference data that is not part of the repository."""
    folder = os.environ.get("BATON_TEST_DATA")
    if not folder:
        pytest.skip("BATON_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def dummy_model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A tiny model to serve with `--load-format dummy`."""
    return write_dummy_model(tmp_path_factory.mktemp("dummy"))


@pytest.fixture(scope="session")
def chat_server() -> Iterator[Server]:
    """One server with a real chat model, for all tests that leave it as they found it."""
    flags = ["--served-model-name", CHAT_MODEL, "--max-model-len", "512"]
    with serve(find_model(CHAT_MODEL), *flags, "--kv-cache-tokens", 4096) as server:
        yield server


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Adds the logs of a failed test's server fixtures to its report."""
    report = yield
    if report.failed and report.when == "call":
        for name, value in getattr(item, "funcargs", {}).items():
            if isinstance(value, Server):
                report.sections.append((f"Log of {name}", value.log()[-LOG_TAIL_CHARACTERS:]))
    return report
