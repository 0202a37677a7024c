from tests.proxy.conftest import engines, lookalikes, serve  # noqa: F401
