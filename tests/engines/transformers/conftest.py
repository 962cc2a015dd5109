import functools

import pytest

from tests.engines.transformers import tiny


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """Family -> the folder of its tiny model."""
    return functools.cache(lambda family: tiny.save(family, tmp_path_factory.mktemp(family)))
