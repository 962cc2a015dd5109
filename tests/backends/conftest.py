from tests.transfer.conftest import nixl_before_ucxx, no_swallowed_exception, pair, process, rank, stack, tap  # noqa: F401
