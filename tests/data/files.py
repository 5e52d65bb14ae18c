"""Writes rows as the other programs do."""

import contextlib
import re
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def parquet(path, **columns):
    pq.write_table(pa.table(columns), path)
    return path


def folder(path, files):
    for name, content in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def edited(path, *changes):
    """Replace patterns in all the parts of a workbook, for what openpyxl does not write."""
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    for pattern, replacement in changes:
        assert any(re.search(pattern, text) for text in parts.values()), pattern
        parts = {name: re.sub(pattern, replacement, text) for name, text in parts.items()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in parts.items():
            archive.writestr(name, text)
    return path


@contextlib.contextmanager
def sheet_of(path, rows):
    """A sheet with these rows, which is saved as ``path`` once it has been styled."""
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    yield book.active
    book.save(path)
