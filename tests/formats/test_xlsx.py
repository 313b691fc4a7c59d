"""The rows of a workbook, as another library reads them."""

import polars as pl
from python_calamine import CalamineWorkbook

from pipeline.formats.xlsx import Sheet, write_xlsx


def test_text_numbers_and_nulls_keep_their_cells(tmp_path):
    texts = ["007", " <a&b> ", "=1+1", "_x0041_", "a\x01\r\nb", None]
    frame = pl.DataFrame({"text": texts, "count": [None, -3, 0, 10**12, None, 5], "mean": [0.25] * 6})
    write_xlsx(tmp_path / "a.xlsx", {}, [Sheet("s", frame.columns, len(frame), [frame[:2], frame[:0], frame[2:]])])
    with CalamineWorkbook.from_path(tmp_path / "a.xlsx") as workbook:
        header, *rows = workbook.get_sheet_by_name("s", load_merged_cells=False).to_python()
    assert header == frame.columns
    assert rows == [["" if value is None else value for value in row] for row in frame.rows()]
