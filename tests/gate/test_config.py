import json
import shutil
from pathlib import Path

import pytest

from tests.cli import tac

DEMO = Path(__file__).parents[2] / "examples" / "demo.tflite"


def configure(text):
    Path("pyproject.toml").write_text(f"[tool.tflite-tac]\n{text}")


def report(*arguments):
    return json.loads(tac(*arguments, "--format", "json").out)


def test_a_flag_beats_a_model_table_which_beats_the_top():
    configure('max-cpu-ops = 0\n[tool.tflite-tac.models."block*"]\nmax-cpu-ops = 3')
    shutil.copy("blocked.tflite", "other.tflite")

    assert tac("check", "blocked.tflite").status == 0
    assert tac("check", "blocked.tflite", "--max-cpu-ops", 0).status == 1
    done = tac("check", "other.tflite")
    assert done.status == 1
    assert 'models."block*" matches none' in done.err


@pytest.mark.parametrize(
    "pattern", ["M", "m.TFLITE", "nets/*", "nets/", r".\nets\v[2]\m.tflite", "*/m.*"]
)
def test_patterns_and_paths_start_at_the_files_folder(pattern, monkeypatch):
    Path("nets/v[2]").mkdir(parents=True)
    shutil.copy("blocked.tflite", "nets/v[2]/m.tflite")
    configure(f"[tool.tflite-tac.models.'{pattern}']\nbaseline = 'clean.tflite'")
    monkeypatch.chdir("nets")

    assert "up from 0" in tac("check", ".").out


@pytest.mark.parametrize("header", ["", "[Tool.TFLITE_TAC]\r\n", "[tflite-tac]\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows_in_any_letter_case(header, encoding):
    text = f'{header}MAX_CPU_OPS = 1\r\nAllow-Fallback = "MYSTERY"\r\nFormat = "JSON"\r\n'
    Path("gate.toml").write_bytes(text.encode(encoding))

    done = tac("check", "blocked.tflite", "--config", "gate.toml")

    (failure,) = json.loads(done.out)["models"][0]["failures"]
    assert (failure["value"], failure["limit"]) == (2, 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "max-cpu-op = 1",
            "tool.tflite-tac.max-cpu-op is not a known key; did you mean max-cpu-ops",
        ),
        ("models.unused.waiv = []", "did you mean waive?"),
        ("models.clean.tflite.max-cpu-ops = 1", 'needs quotes: models."clean.tflite"'),
        ("models = ['a']", "one table for each pattern"),
        ("max-cpu-ops = true", "pyproject.toml: tool.tflite-tac.max-cpu-ops must be a whole"),
        ("waive = [1]", "waive must be a list of names"),
        ("baseline = ''", "baseline is empty"),
        ("devices = 3", "devices must be a list of strings"),
        ("max-cpu-ops = ", "not valid TOML"),
    ],
)
def test_a_wrong_setting_names_its_place(text, message):
    configure(text)

    done = tac("check", "clean.tflite")

    assert done.status == 2
    assert message in done.err


def test_other_peoples_files_are_left_alone(project, monkeypatch):
    configure("max-cpu-ops = 0")
    (project / "inner" / ".git").mkdir(parents=True)
    (project / "inner" / "pyproject.toml").write_text("not TOML")
    monkeypatch.chdir("inner")

    assert tac("check", "../blocked.tflite").status == 0


def test_every_command_plans_alike():
    configure('profile = "TFLITE-CLASSIC"\ndevices = ["nnapi"]\npin-type = { TANH = "CPU" }')

    for found in (
        report("check", "clean.tflite")["models"][0]["report"],
        report("inspect", "clean.tflite"),
        report("annotate", "clean.tflite", "-o", "out.tflite"),
    ):
        assert (found["profile"], found["devices"]) == ("tflite-classic", ["NNAPI", "CPU"])
        assert found["subgraphs"][0]["ops"][1]["device"] == "CPU"
    assert report("inspect", "out.tflite")["plan"]["stored"]
    flagged = report("inspect", "out.tflite", "--devices", "GPU")
    assert (flagged["profile"], flagged["devices"]) == ("tflite-classic", ["GPU", "CPU"])


def test_only_annotate_rewrites_because_of_a_setting():
    configure("rewrite = true\nmax-cpu-ops = 0")

    assert tac("check", DEMO).status == 1
    assert not report("inspect", DEMO)["rewrites"]
    assert report("annotate", DEMO, "-o", "out.tflite")["rewrites"]
    assert tac("check", "out.tflite").status == 0


@pytest.mark.parametrize(
    "heading",
    [
        "tflite-tac",
        "tools.tflite-tac",
        "tool.tflitetac",
        "tool.tflite.tac",
        "tool.tflite-tac]\n[tflite-tac.models.blocked",
    ],
)
def test_budgets_under_a_misspelled_heading_are_an_error(heading):
    Path("pyproject.toml").write_text(f"[{heading}]\nmax-cpu-ops = 0")

    done = tac("check", "blocked.tflite")

    assert done.status == 2
    assert "did you mean [tool.tflite-tac]?" in done.err


def test_other_tables_may_bear_our_name():
    Path("pyproject.toml").write_text(
        '[tool.uv.sources.tflite-tac]\n[tool.tflite-tac-extras]\n[tool."tflite-tac"]\nmax-cpu-ops=0'
    )

    done = tac("check", "blocked.tflite")

    assert (done.status, done.err) == (1, "using settings from pyproject.toml\n")


def test_keys_above_our_table_are_not_dropped():
    Path("gate.toml").write_text("max-cpu-ops = 0\n[tool.tflite-tac.models.clean]\nwaive = []")

    done = tac("check", "blocked.tflite", "--config", "gate.toml")

    assert done.status == 2
    assert "max-cpu-ops stands outside [tool.tflite-tac]" in done.err


def test_an_empty_list_of_allowed_types_allows_none():
    configure("allow-fallback = []")

    assert [tac("check", name).status for name in ("clean.tflite", "blocked.tflite")] == [0, 1]


def test_a_pattern_does_not_match_the_folders_above_the_project(project):
    for pattern, status in ((f"*{project.name}*", 1), ("**/blocked.*", 0), (project / "b*", 0)):
        configure(f"max-cpu-ops = 0\n[tool.tflite-tac.models.'{pattern}']\nmax-cpu-ops = 9")

        assert tac("check", "blocked.tflite").status == status
