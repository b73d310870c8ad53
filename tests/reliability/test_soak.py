"""The soak's verdict. The soak itself takes half an hour: scripts/soak."""

from scripts.reliability.soak import Sample, is_flat


def series(mib, files=lambda minute: 10):
    return [Sample(tenth / 10, mib(tenth / 10), files(tenth / 10)) for tenth in range(300)]


def test_a_cache_that_fills_and_brief_peaks_are_flat():
    assert is_flat(series(lambda minute: 800 + min(200 * minute, 1024) + 300 * (minute % 4 < 0.3)))


def test_a_slow_leak_of_memory_or_files_is_not():
    assert not is_flat(series(lambda minute: 1800 + 5 * minute))
    assert not is_flat(series(lambda minute: 1800, files=lambda minute: 10 + minute // 3))
