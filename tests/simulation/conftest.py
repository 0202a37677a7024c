import pytest

from spectre.gateway.simulation import predict


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(predict, "STREAM_ROUNDS", 300)
    monkeypatch.setattr(predict, "LEAST_ROUNDS", 40)
    monkeypatch.setattr(predict, "WARM_UP_ROUNDS", 30)
