import gzip

import pytest
from simulating import run, tokens

from moesim.errors import InputError
from moesim.scenario.arrivals import read_arrivals

AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
MOONCAKE = "timestamp,input_length,output_length\n"


def two(first, second, name="TIMESTAMP"):
    return f'{name},ContextTokens,GeneratedTokens\n"{first}",40,7\n"{second}",9,2\n'


def saved(folder, text, name="arrivals"):
    (path := folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


@pytest.mark.parametrize(
    "text",
    [
        two("2023-11-16 23:59:59.5000000", "2023-11-17 00:00:01"),
        AZURE + "2023-11-17 01:00:01+01:00,9,2\n2023-11-16T23:59:59.5Z,40,7\n",
        two("2023-11-16 23:59:59,500", "2023-11-17 00:00:01,000"),
        two("2023-11-16 23:59:59.5 UTC", "2023-11-17 00:00:01 UTC"),
        two("2023/11/16 23:59:59.5 PST", "2023/11/17 00:00:01 PST"),
        two("2023-11-16 23:59:59.5 +0100 CET", "2023-11-17 00:00:01 +0100 CET"),
        two("2023-11-16T23:59:59.5", "2023-11-17T00:00:01", "arrival_time"),
        two("01.11.2023 23:59:59.5", "02.11.2023 00:00:01"),
        two("Nov 1, 2023 11:59:59.5 PM", "Thu, 02 Nov 2023 00:00:01 GMT"),
        two("20231116235959.5", "20231117000001"),
        two("20231116235959500", "20231117000001000"),
        '{"timestamp": 500, "input_length": 40, "output_length": 7, "hash_ids": [0, 1]}\n'
        '{"timestamp": 2000, "input_length": 9, "output_length": 2, "hash_ids": [0]}\n',
        two(1700000000.25, 1700000001.75),
        two(1700000000000, 1700000001500, "arrival_time"),
        two(1700000000000000, 1700000001500000),
        two(1700000000000000000, 1700000001500000000),
        two(20, 1520, "Time (ms)"),
        two(20, 1500020, "timestamp [µs]"),
        "\ufeffarrival_s;prompt_tokens;output_tokens\r\n0,5;40;7\r\n2;9;2\r\n",
    ],
)
def test_every_layout_gives_the_same_requests(tmp_path, text):
    for path in (saved(tmp_path, text), saved(tmp_path, gzip.compress(text.encode()), "arrivals.csv.gz")):
        schedule = read_arrivals(path)
        assert schedule.seconds == pytest.approx([0, 1.5])
        assert (schedule.prompt_tokens.tolist(), schedule.output_tokens.tolist()) == ([40, 9], [7, 2])


@pytest.mark.parametrize(("first", "second"), [(20231106233000, 20231107003000), (202311062330, 202311070030)])
def test_digits_that_spell_a_date_are_one(tmp_path, first, second):
    assert read_arrivals(saved(tmp_path, two(first, second))).seconds.tolist() == [0, 3600]


@pytest.mark.parametrize(
    ("text", "unit", "span"),
    [
        (two(45236.9791666667, 45237.0208333333), "days", 3600),
        (two(0, 12.25), "s", 12.25),
        (two(0, 1500), "ms", 1.5),
        (two(0, 1500, "arrival_time"), "ms", 1.5),
        (two(0, 1500, "timestamps"), "ms", 1.5),
        (two(1700000000000, 1700000001500, "arrival_s"), "ms", 1.5),
        (MOONCAKE + "0,4,4\n1.5,4,4\n", "s", 1.5),
        (MOONCAKE + "".join(f"{second},4,4\n" for second in range(200)), "s", 199),
    ],
    ids=lambda value: str(value)[:12],
)
def test_numbers_of_no_known_unit_are_refused_until_it_is_named(tmp_path, text, unit, span):
    workload = {"arrivals": str(saved(tmp_path, text))}
    with pytest.raises(InputError, match=r"--set workload\.arrivals\.unit="):
        run(tokens(0, 1), workload=workload)
    outcome = run(tokens(0, 1), workload=workload, changes={"workload.arrivals.unit": unit})
    assert outcome.figures["total_s"] == pytest.approx(span, abs=0.2)


def test_day_numbers_are_offered_days(tmp_path):
    with pytest.raises(InputError, match=r"span 12 h if it is days.*arrivals\.unit=days"):
        read_arrivals(saved(tmp_path, two(45236.25, 45236.75)))


def test_the_output_gives_the_span_and_the_rate_as_played(tmp_path):
    arrivals = {"file": str(saved(tmp_path, two("2023-11-16 10:00", "2023-11-16 11:00"))), "speedup": 2}
    notes = run(tokens(0, 1), workload={"arrivals": arrivals}).notes
    assert any("2 arrivals span 30 min, at 0.001111 a second" in note for note in notes)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (AZURE + "01/02/2024 10:00,4,4\n", "line 2: the time must be"),
        (two("11.12.2023 23:59", "11.13.2023 00:01"), "line 2: the time must be"),
        (two("2023-11-05 01:59:00 PDT", "2023-11-05 01:01:00 PST"), "line 2: the time must be"),
        (MOONCAKE + "0,4,4\n1,-4,4\n", "line 3: a length is negative"),
        (two("0 s", "1 s"), "line 2: '0 s' in 'TIMESTAMP' is not a number"),
        (MOONCAKE + "0,0,0\n", "line 2: the request has no tokens"),
        (MOONCAKE + "0,1,1\n" * 1_100_000, "limit of 1,000,000"),
        *((two("2023-11-16", "2023-11-17").encode(each), "another encoding") for each in ("utf-16", "utf-16-le")),
    ],
    ids=[
        "day or month",
        "month first",
        "two named zones",
        "negative",
        "units in cells",
        "empty",
        "too long",
        "UTF-16",
        "unmarked UTF-16",
    ],
)
def test_a_file_that_could_be_misread_is_refused(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read_arrivals(saved(tmp_path, text))


@pytest.mark.parametrize("content", [two(0, 1).encode(), gzip.compress(two(0, 1).encode())[:-9]], ids=["plain", "cut"])
def test_a_broken_gzip_file_is_called_one(tmp_path, content):
    with pytest.raises(InputError, match="not a whole gzip file"):
        read_arrivals(saved(tmp_path, content, "arrivals.csv.gz"))


@pytest.mark.parametrize(
    ("name", "count", "last_s", "first_prompt"),
    [("azure_code_2023.csv", 8819, 3435.948, 4808), ("mooncake_conversation.jsonl", 2000, 669, 6758)],
)
def test_the_public_files_read_as_they_stand(shared_data, name, count, last_s, first_prompt):
    schedule = read_arrivals(shared_data / "arrivals" / name)
    assert (len(schedule.seconds), schedule.prompt_tokens[0]) == (count, first_prompt)
    assert schedule.seconds[-1] == pytest.approx(last_s, abs=1e-3)
