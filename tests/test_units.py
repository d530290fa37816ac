import pytest

from moesim import units
from moesim.errors import InputError


def rate(text):
    return units.parse(text, units.RATES, "25 GB/s")


@pytest.mark.parametrize(
    ("read", "text", "value"),
    [
        (units.size, "24GB", 24e9),
        (units.size, "24 GB", 24e9),
        (units.size, "1 GiB", 2**30),
        (units.size, "8 Gb", 1e9),
        (units.size, "1e9 B", 1e9),
        (rate, "400 Gb/s", 50e9),
        (rate, "400 Gbps", 50e9),
        (units.seconds, "5us", 5e-6),
        (units.seconds, "5 µs", 5e-6),
        (units.seconds, "5\u00a0μs", 5e-6),
        (units.seconds, "1e-6 s", 1e-6),
    ],
)
def test_quantities_read_in_bytes_and_seconds(read, text, value):
    assert read(text) == pytest.approx(value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (24, "no unit"),
        ("-1 GB", "negative"),
        ("nan GB", "not a quantity"),
        ("1e999 GB", "finite"),
        ("24 gb", "Letter case"),
        ("1,5 GB", "comma"),
        ("5 ms", "wrong unit"),
    ],
)
def test_a_doubtful_size_is_refused_with_its_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        units.size(text)
