"""Naming the files that users may hand us, but that are not in a format that we read."""

import re
from pathlib import Path

from optim_jax.errors import InputError

_UNPACK, _EXPORT = "unpack it first", "save it as text"
# A format's name, its suffixes, how its files begin, and the way out.
_FORMATS = (
    ("an Excel workbook", ".xlsx .xls", rb"\xd0\xcf\x11\xe0", "save it as CSV"),
    ("an OpenDocument spreadsheet", ".ods", None, "save it as CSV"),
    ("a Parquet file", ".parquet", rb"PAR1\x15", "save it as CSV"),
    ("an Arrow file", "", rb"ARROW1\0", "save it as CSV"),
    ("an SQLite database", "", rb"SQLite format 3\0", "export it as CSV"),
    ("a gzip file", ".gz", rb"\x1f\x8b", _UNPACK),
    ("a zip file", ".zip", rb"PK\x03\x04", _UNPACK),
    ("a bzip2 file", ".bz2", rb"BZh\d1AY&SY", _UNPACK),
    ("an xz file", ".xz", rb"\xfd7zXZ\0", _UNPACK),
    ("a Zstandard file", "", rb"\x28\xb5\x2f\xfd", _UNPACK),
    ("a NumPy file", "", rb"\x93NUMPY", _EXPORT),
    ("a pickle", "", rb"\x80[\x02-\x05]", _EXPORT),
    ("a binary fastText model", "", rb"\xba\x16\x4f\x2f", "give its .vec file"),
    ("a PDF file", "", rb"%PDF-\d", _EXPORT),
    # A count line and a word, then bytes that no number is written with.
    (
        "a binary word2vec file",
        "",
        rb"\d+ \d+\n[^ \n]+ [\s\S]{0,1200}?[\0-\x08\x0e-\x1f]",
        "save it in word2vec's text format",
    ),
)


def refuse_other_formats(path: Path) -> None:
    """Raise an error that names the format if ``path`` is a folder or a known binary file."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; give the path of one file")
    start = b""
    if path.is_file():  # a pipe can be read only once
        with path.open("rb") as file:
            start = file.read(2048)
    for name, suffixes, magic, way_out in _FORMATS:
        if path.suffix.lower() in suffixes.split() or (magic and re.match(magic, start)):
            raise InputError(f"{path} is not a text file but {name}; {way_out}")
