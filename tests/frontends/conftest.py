import pytest


@pytest.fixture
def keras_device(device):
    """`device`, made Keras's default."""
    with pytest.importorskip("keras").device(f"{device.type}:0"):
        yield device
