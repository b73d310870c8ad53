import pytest
import torch

from segcli.backends.conv import launch as conv
from segcli.backends.cpu import library


def forget_library():
    library.load_library.cache_clear()
    conv.library.cache_clear()


@pytest.fixture(autouse=True)
def seeded_on_two_threads():
    """Also fails when the kernels are not built: falling back would compare torch with itself."""
    assert conv.library() is not None
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=library.usable_isas())
def isa(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SEGCLI_CPU_ISA", request.param)
        forget_library()
        assert f"conv-{request.param}-" in str(conv.library())
        yield request.param
    forget_library()


@pytest.fixture
def convolutions(monkeypatch):
    """The weight shapes of the native forward convolutions so far."""
    shapes, convolve = [], conv.convolve

    def record(*arguments, **options):
        shapes.append(tuple(arguments[3].shape))
        return convolve(*arguments, **options)

    monkeypatch.setattr(conv, "convolve", record)
    return shapes
