from tests.executor.models.conftest import saved  # noqa: F401
