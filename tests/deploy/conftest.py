"""Fixtures of the deployment tests."""

from collections.abc import Iterator

import pytest

from tests.deploy.control_plane import ControlPlane, start_control_plane


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory: pytest.TempPathFactory) -> Iterator[ControlPlane]:
    with start_control_plane(tmp_path_factory.mktemp("kubernetes")) as plane:
        yield plane
