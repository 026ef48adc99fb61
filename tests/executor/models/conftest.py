import functools

import pytest

from tests.executor.models.families import random_reference


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Return a family's `transformers` model and the folder that it is saved in."""

    @functools.cache
    def save(family):
        reference, folder = random_reference(family), tmp_path_factory.mktemp(family)
        reference.save_pretrained(folder, max_shard_size="6KB" if "llama" in family else "1GB")
        return reference, folder

    return save
