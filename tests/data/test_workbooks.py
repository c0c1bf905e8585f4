import datetime
import pickle
import zipfile
from pathlib import Path

import pytest
import xlsxwriter
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tutelage import InputError
from tutelage.data import Data, write_rows
from tutelage.data.writers import holds_rows

TABLE = [["Question", "ANSWER"], ["2+2?", 4], ["Code?", "007"], ["Sodium?", "NA"]]
ANSWERS = ["4", "007", "NA"]


def workbook(sheets, edit=None, name="book.xlsx"):
    with xlsxwriter.Workbook(name) as book:
        for title, rows in sheets.items():
            sheet = book.add_worksheet(title)
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
        if edit:
            edit(book, sheet)
    return name


def answers(data):
    return [talk.reference for talk in data.prompts()]


@pytest.mark.parametrize(
    ("rows", "last"),
    [
        (TABLE, 4),
        ([["Our questions"], [], *TABLE], 6),
        ([["Exported by", "Ann"], [], *TABLE[:2], [], *TABLE[2:]], 7),
        ([[], [], *([None, None, *row] for row in TABLE)], 6),
        ([["Title"], *([None, *row] for row in TABLE)], 5),
    ],
)
def test_the_header_is_found_as_in_csv(rows, last):
    data = Data(workbook({"Sheet1": rows, "Empty": []}))
    assert (answers(data), data.where(2)) == (ANSWERS, f"book.xlsx, sheet 'Sheet1', row {last}")
    assert list(pickle.loads(pickle.dumps(data))) == list(data)


def test_cells_become_the_text_that_was_meant():
    cells = [
        (4.0, "", "4"),
        (0.1 + 0.2, "", "0.3"),
        (-1e-5, "", "-0.00001"),
        (1234567890123456, "", "1234567890123456"),
        (True, "", "TRUE"),
        (7, "000", "007"),
        (0.125, "0%", "12.5%"),
        (1, "0.00%", "100%"),
        (datetime.date(2024, 2, 1), "dd/mm/yy", "2024-02-01"),
        (datetime.datetime(2024, 2, 1, 9, 30), "dd/mm/yy hh:mm", "2024-02-01 09:30:00"),
        (datetime.time(9, 30), "hh:mm", "09:30:00"),
        (1.5, "[h]:mm", "36:00:00"),
    ]

    def fill(book, sheet):
        for row, (value, shown, _) in enumerate(cells, 1):
            sheet.write_row(row, 0, ["q", value], book.add_format({"num_format": shown}))
        sheet.write_formula(0, 1, '="answer"', None, "answer")

    assert answers(Data(workbook({"a": TABLE[:1]}, fill))) == [text for _, _, text in cells]


def test_a_cell_merged_down_belongs_to_each_row():
    data = Data(workbook({"a": TABLE}, lambda _, sheet: sheet.merge_range("A2:A3", "Both?")))
    assert [row["Question"] for row in data] == ["Both?", "Both?", "Sodium?"]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda _, sheet: sheet.write_formula("B3", "=1/0", None, "#DIV/0!"), "cell B3: the cell shows #DIV/0!"),
        (lambda _, sheet: sheet.write_formula("B3", "=1+1"), "cell B3: a formula has no stored result"),
        (lambda _, sheet: sheet.write_formula("B3", "=1+1", None, ""), "cell B3: a formula has no stored result"),
        (lambda _, sheet: sheet.write("XFD1048576", "stray"), "up to row 1048576: .* Delete the stray cells"),
        (lambda _, sheet: sheet.write("CA1000000", "stray"), "Delete the stray cells"),
        (lambda _, sheet: sheet.write("B1", "Question"), "row 1: two columns are named"),
        (lambda _, sheet: sheet.write("D3", "note"), "cell D3: 'note' has no name"),
    ],
)
def test_cells_that_would_be_misread_are_refused(edit, message):
    with pytest.raises(InputError, match=f"book.xlsx, sheet 'a', .*{message}"):
        Data(workbook({"a": TABLE}, edit))


def test_sheets_are_splits_or_are_chosen(capsys):
    data = Data(workbook({"Notes": [["By Ann"]], "Training": TABLE, "Test set": TABLE[:2]}))
    assert (answers(data), answers(data.part("test"))) == (ANSWERS, ["4"])
    assert "not read: Notes" in capsys.readouterr().err
    assert data.describe()["overlap"]["test"]["rows"] == 1
    assert answers(Data(workbook({"Read me": [["By Ann"]], "May": TABLE}))) == ANSWERS
    assert "not read: Read me" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"the sheets 'May', 'Test cases'\. Choose one with split="):
        Data(workbook({"May": TABLE, "Test cases": TABLE[:2]}))
    assert answers(Data("book.xlsx", split="May")) == ANSWERS
    with pytest.raises(InputError, match="no sheet 'June'"):
        Data("book.xlsx", split="June")
    assert answers(Data(workbook({"May": TABLE, "Old": TABLE[:2]}, lambda _, sheet: sheet.hide()))) == ANSWERS
    assert answers(Data("book.xlsx", split="Old")) == ["4"]


def test_a_folder_reads_workbooks_only_if_it_has_nothing_else(capsys):
    Path("set").mkdir()
    workbook({"a": TABLE}, name="set/x.xlsx")
    Path("set/~$x.xlsx").write_text("lock")
    assert answers(Data("set")) == ANSWERS
    Path("set/x.csv").write_text("question,answer\nq,a\n")
    assert answers(Data("set")) == ["a"]
    assert "are not read: x.xlsx." in capsys.readouterr().err


def open_document(*cells):
    def text(value):
        return f'<table:table-cell office:value-type="string"><text:p>{value}</text:p></table:table-cell>'

    rows = [text("question") + text("answer"), *(text("q") + cell for cell in cells)]
    body = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    with zipfile.ZipFile("book.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<office:body><table:table table:name="a">{body}</table:table></office:body>')
    return "book.ods"


def test_open_document():
    assert answers(Data(open_document('<table:table-cell office:value-type="float" office:value="4"/>'))) == ["4"]
    with pytest.raises(InputError, match="Delete the stray cells"):
        Data(open_document('<table:table-cell table:number-columns-repeated="9000000" office:value-type="float"/>'))
    with pytest.raises(InputError, match="sheet 'a', row 2, column 2: the cell shows an error"):
        Data(open_document('<table:table-cell table:formula="of:=1/0" calcext:value-type="error"/>'))
    with pytest.raises(InputError, match="no stored result"):
        Data(open_document('<table:table-cell table:formula="of:=1+1"/>'))


PIECES = st.sampled_from([*"a é=+-@'&<\t\r\n\x01😀", "<r>", "</r>", "_x0041_", "http://a.example", "{=1}", "007"])
TEXT = st.lists(PIECES, max_size=4).map("".join)


@settings(derandomize=True, max_examples=40, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(TEXT, st.integers() | st.floats(allow_nan=False)), min_size=1, max_size=5))
def test_any_text_or_number_survives_a_workbook(cells):
    write_rows(({"=text": text, "number": number} for text, number in cells), "rows.xlsx")
    assert [tuple(row.values()) for row in Data("rows.xlsx")] == [(text, str(number)) for text, number in cells]


def test_written_text_is_never_a_formula_a_link_or_cut():
    texts = ["=1+1", "{=1+1}", "http://a.example", "<r></r></is><f>1+1</f><is><r></r>", "x" * 32_767]
    write_rows(rows := [{"=head": text} for text in texts], "rows.xlsx")
    with zipfile.ZipFile("rows.xlsx") as archive:
        sheet = archive.read("xl/worksheets/sheet1.xml")
    assert b"<f>" not in sheet and b"<f " not in sheet and b"hyperlink" not in sheet
    assert list(Data("rows.xlsx")) == rows and holds_rows(Path("rows.xlsx"), rows)
    with pytest.raises(InputError, match=r"row 2: 'a' has 32,768 characters.*\.jsonl"):
        write_rows([{"a": "x"}, {"a": "😀" * 16_384}], "rows.xlsx")
    assert list(Data("rows.xlsx")) == rows


@pytest.mark.parametrize(
    ("value", "shown_by", "text"),
    [
        *((0.5, code, "50%") for code in ('0" "%', "0\\ %", "#,##0%", "0.0%;-0.0%")),
        (7, "00000;;", "00007"),
        (12340007, "00000\\-0000", "01234-0007"),
    ],
)
def test_a_format_of_any_locale_keeps_a_numbers_meaning(value, shown_by, text):
    with xlsxwriter.Workbook("rows.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["prompt", "response"])
        sheet.write(1, 0, "a")
        sheet.write(1, 1, value, book.add_format({"num_format": shown_by}))
    assert Data("rows.xlsx")[0]["response"] == text
