"""Tables of timings, as spreadsheets save them."""

import pytest

from tflite_tac import UsageError
from tflite_tac.calibration.timings import read_timings

HEAD = "model,device,milliseconds\n"
CLEAN = f"{HEAD}a,CPU,1.5\nb,GPU,1234.5\n"


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "t.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return [(t.model, t.device, t.microseconds) for t in read_timings(path)]

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("GPU", "\uff27\uff30\uff35"),
        "Café;;\nModel;Device;Durée (µs)\na;CPU;1\xa0500\nb;GPU;1234500 µs\n".encode("cp1252"),
        ("Модели\n" + CLEAN).encode("cp1251"),
        "sep=;\nModel;Device;Milliseconds\na;cpu;1,5\nb;gpu;1.234,5\n",
        "Pixel 8, cold\n\n,,\n" + CLEAN + ",,\n,,-\n# rerun b\nTotal,,1236\nSigned: me\n",
        f'{HEAD}a,CPU,"1,5"\n{HEAD}"b", GPU ,"1\u202f234,5"\n',
        f'{HEAD}a,CPU,1.5 ms\n# b,GPU,9\nb,GPU,"1,234.5"\n',
        f"{HEAD}a,CPU,1500 µs\nb,GPU,1.2345E+03\n",
        ",Latency (ms),Model name,Notes,Backend,Device\n0,1.5,a,,CPU,S24\n1,1234.5,b,hot,GPU,S24\n",
        "graph|delegate|avgTimeUs\na|CPU|1500\nb|GPU|1234500\n",
        "File,Device,Time\n,,(us)\na,CPU,1500\nb,GPU,1234500\n",
        "Model,Inference device,Runs/s,Latency\na,CPU,9,1.5\nb,GPU,9,1234.5\n",
        "model,device,init (ms),microseconds\na,CPU,9,1500\nb,GPU,9,1234500\n",
    ],
)
def test_every_form_gives_the_same_timings(read, content):
    assert read(content) == [("a", "CPU", 1500), ("b", "GPU", 1234500)]


@pytest.mark.parametrize(
    ("cells", "delimiter", "first_ms"),
    [
        (["1.234", "2"], ",", 1.234),
        (["1.234", "2.5"], ";", 1.234),
        (["1.234", "2,5"], ";", 1234),
        (["1,234", "0,123"], ";", 1.234),
        (["1,234", "2.5"], "\t", 1234),
    ],
)
def test_other_numbers_settle_the_decimal_mark(read, cells, delimiter, first_ms):
    rows = [["model", "device", "ms"], *(["a", "CPU", cell] for cell in cells)]
    assert read("\n".join(map(delimiter.join, rows)))[0][2] == pytest.approx(1000 * first_ms)


def test_an_empty_time_is_no_timing(read):
    assert read(f"{HEAD}a,CPU,\nb,GPU,n/a\nc,GPU") == [
        ("a", "CPU", None),
        ("b", "GPU", None),
        ("c", "GPU", None),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f'{HEAD}a,CPU,"1,234"', "line 2: the time '1,234' is ambiguous: write 1,2340 .* or 1234"),
        ("model;device;ms\na;CPU;1.234", "line 2: the time '1.234' is ambiguous"),
        ("model;device;ms\na;CPU;1,5\nb;CPU;2.5\nc;CPU;1.234", "line 4: .* is ambiguous"),
        (f"{HEAD}a,CPU,1,5", "line 2 has more cells than the 3 columns"),
        (f"{HEAD[:-1]},,\na,CPU,1,5", "line 2 has more cells than the 3 columns"),
        (f"{HEAD}a,CPU,01. Mai", "line 2: the time '01. Mai' is not a number"),
        (f"{HEAD}a,CPU,inf", "is not a number"),
        (f"{HEAD}a,CPU,0", "must be above 0"),
        (f"{HEAD}a,CPU,-3", "must be above 0"),
        (f"{HEAD}a,CPU,1e999", "is out of range"),
        (f"{HEAD}a,CPU,1\n,GPU,2", "line 3 names no model"),
        (f"{HEAD}a,,1", "line 2 names no device"),
        ("model,device,avg ms,median ms\n", "'avg ms' and 'median ms' could each be the time"),
        ("model,device,init time (ms),latency\n", r"'init time \(ms\)' and 'latency' could each"),
        ("model,device,milliseconds,microseconds\n", "could each be the time"),
        ("model,device,init (ms),result\n", "is not the time of an ordinary run"),
        (f"{HEAD}café,CPU,1".encode("cp1252"), r"line 2: 'caf\\xe9' is not UTF-8"),
        ("model,device,time (μs)\na,CPU,1".encode("gbk"), "line 1: .* is not UTF-8"),
        (CLEAN.removeprefix(HEAD), "found no header"),
        ("model,device,runs/s\na,CPU,1", "found no header"),
        ("model,ms\na,1", "found no header with the columns model, device, milliseconds"),
        ("", "found no header"),
        (b"PK\x03\x04\x14\x00abc", "save it as CSV"),
        pytest.param(HEAD + "a" * 200_000, "field larger", id="huge-cell"),
    ],
)
def test_what_could_only_be_guessed_is_refused(read, content, message):
    with pytest.raises(UsageError, match=f"t.csv: .*{message}"):
        read(content)


def test_a_possessive_is_no_unit(tmp_path):
    path = tmp_path / "times.csv"
    path.write_text("model,device,Model's time (ms)\na,CPU,2\n")
    assert read_timings(path)[0].microseconds == 2000
