"""Fixtures for the engine's tests."""

import pytest

import tiny


@pytest.fixture(scope="module")
def engine():
    return tiny.engine()


@pytest.fixture
def write_file(tmp_path):
    def write(content, name="a.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write
