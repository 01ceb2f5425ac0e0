import pytest


@pytest.fixture(autouse=True)
def no_device_override(monkeypatch):
    monkeypatch.delenv("GPUNN_DEVICE", raising=False)


@pytest.fixture(params=["numpy", "cpu"])
def device(request):
    """The name of each backend in turn."""
    return request.param
