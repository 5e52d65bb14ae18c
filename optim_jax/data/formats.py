"""Naming the files that users may hand us where text is expected."""

import re
from pathlib import Path

from optim_jax.errors import InputError

_UNPACK, _EXPORT = "unpack it first", "save it as text"
# A format's name, its suffixes, how its files begin, and the way out.
_FORMATS = (
    (
        "an old or password-protected Excel workbook",
        "",
        rb"\xd0\xcf\x11\xe0",
        "save it as CSV, or as .xlsx without a password",
    ),
    ("an Excel binary workbook", ".xlsb", None, "save it as CSV or .xlsx"),
    ("an OpenDocument spreadsheet", ".ods", None, "save it as CSV or .xlsx"),
    ("a Parquet file", "", rb"PAR1\x15", _EXPORT),
    ("an Arrow file", "", rb"ARROW1\0", "save it as CSV or Parquet"),
    ("an SQLite database", "", rb"SQLite format 3\0", "export it as CSV"),
    ("a file that is gzipped twice", "", rb"\x1f\x8b", _UNPACK),
    ("a tar archive", "", rb"[\s\S]{257}ustar[\0 ][0 ][0\0]", _UNPACK),
    ("a zip file", ".zip", rb"PK\x03\x04", _UNPACK),
    ("a bzip2 file", ".bz2", rb"BZh\d1AY&SY", _UNPACK),
    ("an xz file", ".xz", rb"\xfd7zXZ\0", _UNPACK),
    ("a Zstandard file", "", rb"\x28\xb5\x2f\xfd", _UNPACK),
    ("a NumPy file", "", rb"\x93NUMPY", _EXPORT),
    ("a pickle", "", rb"\x80[\x02-\x05]", _EXPORT),
    ("a binary fastText model", "", rb"\xba\x16\x4f\x2f", "give its .vec file"),
    ("a PDF file", "", rb"%PDF-\d", _EXPORT),
    ("a Rich Text file", "", rb"\{\\rtf\d", _EXPORT),
)


def refuse_other_formats(path: Path, start: bytes) -> None:
    """Raise an error that names the format if ``path``, which begins with ``start``, is no text."""
    for name, suffixes, magic, way_out in _FORMATS:
        if path.suffix.lower() in suffixes.split() or (magic and re.match(magic, start)):
            raise InputError(f"{path} is not a text file but {name}; {way_out}")
