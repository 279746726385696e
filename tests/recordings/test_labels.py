import pytest

from neophobe.errors import NeophobeError
from neophobe.recordings.labels import Label, read_labels


@pytest.mark.parametrize(
    "text",
    [
        "recording,start,end,label\nrun,1.5,2,=cone\n",
        "\ufeffMy labels\r\n\r\nLabel; Recording ;START;End;note\r\n'=cone;run;1,5;2;x\r\n;;;;\r\n",
        'recording\tstart\tend\tlabel\n"run"\t1.50\t2e0\t =cone \n\n',
    ],
)
def test_label_dialects_give_the_same_labels(tmp_path, text):
    (tmp_path / "labels.csv").write_bytes(text.encode())
    assert read_labels(tmp_path / "labels.csv") == [Label("run", 1.5, 2.0, "=cone")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,from,to\n", "needs a header"),
        ('recording,start,end,label\nrun,"1,250","1,300",cone\n', "decimal or a thousands comma"),
        ('recording,start,end,label\nrun,1,2,"cone\nrun,3,4,box\n', "never closed"),
        ("recording,start,end,label,label\nrun,1,2,cone,normal\n", "two columns called 'label'"),
        ("recording,start,end,label\nrun,0:01,2,cone\n", "line 2: start and end must be seconds"),
        ("recording,start,end,label\nrun,3,2,cone\n", "line 2: .* no earlier"),
        ("recording,start,end,label\nrun,1,5,2,5,cone\n", "line 2: .* more cells"),
    ],
)
def test_invalid_labels_error_names_the_cause(tmp_path, text, message):
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(NeophobeError, match=message):
        read_labels(tmp_path / "labels.csv")


@pytest.mark.parametrize("row", ["run;2.5;1,300;Normal\0", "run;2,5;1.300;normal", "run;2,5;1 300;normal"])
def test_thousands_separator_follows_from_decimal_mark(tmp_path, row):
    (tmp_path / "labels.csv").write_text(f"recording;start;end;label\n{row}\n")
    assert read_labels(tmp_path / "labels.csv") == [Label("run", 2.5, 1300, "normal")]


@pytest.mark.parametrize(
    ("text", "expected"), [("normal.", "normal"), ("'Unsure?'", "unsure"), ("cone.", "cone.")]
)
def test_punctuation_around_reserved_label_is_ignored(tmp_path, text, expected):
    (tmp_path / "labels.csv").write_text(f"recording,start,end,label\nrun,1,2,{text}\n")
    assert read_labels(tmp_path / "labels.csv") == [Label("run", 1, 2, expected)]
