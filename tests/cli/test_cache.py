"""The folder in which the command keeps compiled programs."""

import os
import stat

import jax
import platformdirs
import pytest

from optim_jax.cli.process import cache_compilations


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Sets the cache up as a new command would. Returns what that tells JAX."""

    def start(folder):
        told = {"jax_compilation_cache_dir": None, "jax_enable_compilation_cache": True}
        with monkeypatch.context() as patch:
            patch.setattr(platformdirs, "user_cache_path", lambda name: folder)
            patch.setattr(type(jax.config), "values", told)
            patch.setattr(jax.config, "update", told.__setitem__)
            cache_compilations()
        return told

    usual = os.umask(0o002)
    yield start
    os.umask(usual)


def test_only_its_owner_can_write_the_cache(start, tmp_path):
    folder = tmp_path / "cache/optim-jax"
    assert start(folder)["jax_compilation_cache_dir"] == str(folder)
    assert {stat.S_IMODE(x.stat().st_mode) for x in (folder, folder.parent)} == {0o700}
    (folder / "steps").mkdir()
    for mode, kept in (0o755, True), (0o775, False):
        folder.chmod(mode)
        start(folder)
        assert (stat.S_IMODE(folder.stat().st_mode), (folder / "steps").exists()) == (0o700, kept)


def test_a_cache_that_cannot_be_written_gives_a_warning_and_is_not_used(start, tmp_path, caplog):
    (tmp_path / "file").touch()
    told = start(tmp_path / "file/optim-jax")
    assert told["jax_compilation_cache_dir"] is None
    assert told["jax_persistent_cache_enable_xla_caches"] == "none"
    assert "compiled programs cannot be kept in" in caplog.text


def test_half_an_entry_is_removed(start, tmp_path, caplog):
    for name in ("whole-cache", "whole-atime", "half-cache"):
        (tmp_path / name).write_bytes(bytes(8))
    start(tmp_path)
    assert [path.name for path in tmp_path.glob("*-cache")] == ["whole-cache"]
    assert "removed a damaged entry" in caplog.text
