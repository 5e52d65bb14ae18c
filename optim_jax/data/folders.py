"""A folder for each label, holding a file for each text."""

import re
from pathlib import Path

from optim_jax.data.examples import some
from optim_jax.data.opening import decode, read_bytes, require_within_limit
from optim_jax.data.options import FileOptions
from optim_jax.data.tables import Row, Table
from optim_jax.errors import InputError, log

_LEFT_BY_SYSTEMS = ("__macosx", "thumbs.db", "desktop.ini", "icon\r")


def read_folder(path: Path, options: FileOptions, labelled: bool) -> Table:
    """Read the files by label, and then by name. Texts without labels need no subfolders."""
    entries = entries_of(path)
    files = [entry for entry in entries if not entry.is_dir()]
    folders = [entry for entry in entries if entry.is_dir()]
    if labelled:
        if not folders:
            raise InputError(
                f"{path} is a folder without subfolders. Give the path of one file, or of a folder "
                "that has a subfolder of text files for each label"
            )
        if files:
            names = some([file.name for file in files])
            log.warning("%s: skipped the files outside the labels' folders: %s", path, names)
        files = []
    for folder in folders:
        if not (own := entries_of(folder)):
            log.warning("%s is empty, and so is no label", folder)
        files += own
    if odd := next((file for file in files if not file.is_file()), None):
        raise InputError(
            f"{odd} is not a text file, as all in a label's folder must be. If {odd.parent} has a "
            "folder for each label, give that"
        )
    size = sum(file.stat().st_size for file in files)
    require_within_limit(path, size)

    log.info("%s: a text in each file%s", path, ", labelled by its folder" * labelled)
    rows, size = [], 0
    for number, file in enumerate(files, 1):
        data = read_bytes(file)
        size += len(data)
        require_within_limit(path, size)
        text = decode(file, data, options.encoding).strip()
        label = file.parent.name if file.parent != path else None
        rows.append(Row(number, [file.relative_to(path).as_posix(), label, text]))
    names_of = [row.cells[0] for row in rows]
    return Table(path, ["file", "label", "text"], rows, lambda n: names_of[n - 1], fixed=True)


def entries_of(folder: Path) -> list[Path]:
    """What the user put in ``folder``, sorted so that 2.txt comes before 10.txt."""

    def key(entry: Path) -> tuple[str, str]:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), entry.name), entry.name

    shown = (entry for entry in folder.iterdir() if not entry.name.startswith((".", "~$")))
    return sorted((x for x in shown if x.name.lower() not in _LEFT_BY_SYSTEMS), key=key)
