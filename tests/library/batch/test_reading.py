import pytest

from motet.errors import MotetError
from motet.library.batch.reading import read_records

ROWS = [
    {"id": "007", "input": "Café, tea; milk.", "speed": 1.25, "raw": True},
    {"input": "1989", "seed": 7},
]


def read(tmp_path, content, name="rows.csv", encoding="utf-8"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_records(path, encoding))


@pytest.mark.parametrize(
    "text",
    [
        'id,input,speed,raw,seed\n007,"Café, tea; milk.",1.25,true,\n,1989,,,7\n',
        '\ufeff"ID";"Input";Speed;RAW;Seed\r\n007;"Café, tea; milk.";1,25;TRUE;\r\n;1989;;;7',
        "id\tinput\tspeed\traw\tseed\r007\tCafé, tea; milk.\t1.25\tTrue\r\t1989\t\t\t7\r",
        'sep=,\n,,\n id , input ,speed,raw,seed,,\n\n007, "Café, tea; milk.",1.25,true,,,\n'
        ",,,,\n,1989,,,7,,\n,,,,\n",
    ],
    ids=["clean", "European Excel", "tabs", "padded"],
)
def test_a_table_is_read_alike_however_a_spreadsheet_saved_it(tmp_path, text):
    assert [(each.fields, each.problem) for each in read(tmp_path, text)] == [
        (row, None) for row in ROWS
    ]


def test_a_table_of_one_column_keeps_its_commas_and_semicolons(tmp_path):
    records = read(tmp_path, 'Input\nOne, two; three.\n"Four,\nfive."\nSix.\n')
    texts = [(each.line, each.fields["input"]) for each in records]
    assert texts == [(2, "One, two; three."), (3, "Four,\nfive."), (5, "Six.")]


def test_a_row_that_would_lose_words_is_refused_and_the_next_is_read(tmp_path):
    text = 'id,input\na,One, two.\nb,"Stop," she said.\nc,Fine.\nd,"Never closed\ne,Lost.\n'
    comma, quote, fine, unclosed = read(tmp_path, text)
    assert "'two.' is under no column name" in comma.problem
    assert (quote.line, "quotation mark" in quote.problem) == (3, True)
    assert (fine.line, fine.problem) == (4, None)
    assert "Lines 5 to 6" in unclosed.problem


def test_json_lines_are_numbered_as_in_the_file(tmp_path):
    text = '\ufeff{"input": "a\u2028b"}\r\n\r\n{"input": \r\n"b"\r\n' + "[" * 100_000
    good, broken, bare, deep = read(tmp_path, text, "rows.jsonl")
    assert (good.line, good.fields) == (1, {"input": "a\u2028b"})
    assert (broken.line, bare.line, deep.line) == (3, 4, 5)
    assert ("not valid JSON" in broken.problem, "object" in bare.problem) == (True, True)
    assert "too deeply" in deep.problem


def test_another_encoding_is_read_once_it_is_named(tmp_path):
    (record,) = read(tmp_path, "input\nCafé\n".encode("utf-16"), encoding="utf-16")
    assert record.fields == {"input": "Café"}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("rows.csv", "input\nCafé\n".encode("cp1252"), "--encoding"),
        ("rows.csv", "input\nHello\n".encode("utf-16-le"), "--encoding"),
        ("rows.csv", "id,text\n1,Hello\n", "must be 'input'"),
        ("rows.csv", "input,vocie\nHello,ryan\n", "'vocie'"),
        ("rows.csv", "input,Voice,voice\nHello,a,b\n", "two columns named 'voice'"),
        ("rows.csv", "\n\n", "no rows"),
        ("rows.json", '[\n {"input": "Hello"}\n]', "JSON Lines"),
        ("rows.xlsx", b"PK\x03\x04", r"\.csv"),
    ],
)
def test_a_fault_of_the_whole_file_is_named(tmp_path, name, content, cause):
    with pytest.raises(MotetError, match=cause):
        read(tmp_path, content, name)
