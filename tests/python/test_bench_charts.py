import csv
import re
from xml.etree import ElementTree

import pytest

from foveal.__main__ import main
from foveal._tools.bench import series
from foveal._tools.bench.series import Bar, Key, Point
from foveal._tools.bench.summary import COLUMNS

pytest.importorskip("matplotlib")


def write(path, *races):
    """A race is its row's columns, and each contender's time. None is a failure."""
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS)
        writer.writeheader()
        for row, times in races:
            for contender, time in times.items():
                figures = {"microseconds": time, "rate": 100 / time, "share": 0.5} if time else {}
                writer.writerow({"suite": "prefill", "dtype": "bfloat16", "contender": contender, **row, **figures})
    return path


def test_a_ratio_comes_from_the_last_run_that_has_both_sides(tmp_path):
    a, b, c, d = ({"name": name} for name in "abcd")
    first = write(tmp_path / "1.csv", *((row, {"foveal": 10, "cudnn": 30, "fa3": 20}) for row in (a, b, c, d)))
    second = write(
        tmp_path / "2.csv",
        (b, {"cuda-hopper": 100, "cuda-portable": 160, "flash": 80, "fa3": None}),
        (c, {"foveal": 1, "fa3": None}),
        (d, {"foveal": None, "fa3": 5}),
    )
    found = series.read([first, second]).series
    assert found[Key("prefill", "bfloat16")].bars == {
        "a": Bar(2, "fa3", 0.5),
        "b": Bar(0.8, "flash", 0.5),
        "c": Bar(2, "fa3", 0.5),
        "d": Bar(None, "fa3"),
    }
    assert found[Key("prefill", "bfloat16", "portable")].bars == {"b": Bar(0.5, "flash", 0.5)}


def test_each_kind_of_result_is_drawn(tmp_path):
    growth = {"suite": "growth", "workspace_bytes": 4096}
    races = write(
        tmp_path / "races.csv",
        ({"name": "lost"}, {"foveal": 10, "fa3": 9}),
        ({"suite": "eight-bit", "name": "dit", "feature": "8-bit"}, {"8bit": 2, "foveal": 4, "fa3": 5, "fa3-fp8": 3}),
        ({"suite": "serving", "name": "mixed", "feature": "mixed"}, {"foveal": 9, "plain": 10}),
        *((growth | {"name": f"step-{n}k", "kv_len": 1024 * n, "keys": 2048 * n}, {"foveal": n}) for n in (1, 2)),
    )
    (tmp_path / "models.csv").write_text("name,compiled,sdpa_ms,fused_ms,difference\nmodel,False,3,1,0.01\n")
    (tmp_path / "host.csv").write_text("shape,call,host_us,of_sdpa\ndecode,sdpa,20,1\ndecode,ours,15,0.75\n")
    files = [races, tmp_path / "models.csv", tmp_path / "host.csv"]
    assert series.read(files).curves == {"step, bfloat16": {1024: Point(100, 2), 2048: Point(50, 1)}}

    assert main(["bench", "--draw", *map(str, files), "--into", str(tmp_path / "charts")]) == 0
    texts = {
        "headline": ("0.90x", "1.50x", "3.00x"),
        "prefill-bfloat16": ("0.90x", "50% of the limit, vs fa3"),
        "eight-bit-bfloat16-8bit": ("2.50x",),
        "eight-bit-bfloat16-8bit-fp8": ("1.50x",),
        "serving-bfloat16": ("0.90x",),
        "models-bfloat16": ("3.00x",),
        "host-bfloat16": ("0.75x",),
        "growth": ("step, bfloat16",),
    }
    assert {path.stem for path in (tmp_path / "charts").iterdir()} == texts.keys()
    for name, expected in texts.items():
        drawn = set(ElementTree.parse(tmp_path / "charts" / f"{name}.svg").getroot().itertext())
        assert drawn >= set(expected)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("a,b\n", "pass a file that foveal bench wrote"),
        (",".join(COLUMNS), "no row of .* has a rival's time"),
        (",".join(COLUMNS) + "\nH100,prefill,row", "line 2 of .* is cut short"),
    ],
)
def test_what_cannot_be_drawn_is_refused(tmp_path, capsys, contents, message):
    (tmp_path / "results.csv").write_text(contents)
    assert main(["bench", "--draw", str(tmp_path / "results.csv"), "--into", str(tmp_path)]) == 1
    assert re.search(message, capsys.readouterr().err)


def test_results_that_a_spreadsheet_saved_read_like_clean_ones(tmp_path):
    clean = write(tmp_path / "clean.csv", ({"name": "café"}, {"foveal": 1.5, "flash": 4.5}))
    saved = tmp_path / "saved.csv"
    saved.write_text("Results\n" + clean.read_text().replace(",", ";").replace(".", ","), "utf-16")
    assert series.read([saved]) == series.read([clean])
    saved.write_text(clean.read_text().replace("4.5", "4.5 us"))
    with pytest.raises(ValueError, match=r"line 3: microseconds is '4\.5 us'"):
        series.read([saved])


def test_no_chart_is_written_over_its_results(tmp_path, capsys):
    results = write(tmp_path / "prefill-bfloat16.svg", ({"name": "row"}, {"foveal": 1, "flash": 2}))
    before = results.read_bytes()
    assert main(["bench", "--draw", str(results), "--into", str(tmp_path)]) == 1
    assert "would overwrite an input" in capsys.readouterr().err
    assert (list(tmp_path.iterdir()), results.read_bytes()) == ([results], before)


def test_a_suite_is_no_path_and_a_name_no_formula(tmp_path):
    results = write(tmp_path / "results.csv", ({"suite": "../mine", "name": r"$\x$"}, {"foveal": 1, "flash": 2}))
    assert main(["bench", "--draw", str(results), "--into", str(tmp_path / "charts")]) == 0
    assert r"$\x$" in (tmp_path / "charts" / "..%2Fmine-bfloat16.svg").read_text()
