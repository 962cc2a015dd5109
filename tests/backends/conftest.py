from tests.transfer.conftest import no_swallowed_exception, pair, process, rank, stack  # noqa: F401
