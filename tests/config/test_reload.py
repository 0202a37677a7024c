"""Noticing a change, however it is made. tests/proxy/test_process.py has the running gateway."""

import os

import pytest

from spectre.gateway.config.reload import ConfigSource


def text(port):
    return f"models:\n  big:\n    urls: {port}\n"


def port(source):
    return source.config.models["big"].urls[0].address.port


def poll(source, times=2):
    """What the gateway does twice a second. Returns the number of reloads."""
    reloads = 0
    for _ in range(times):
        if source.changed():
            source.reload()
            reloads += 1
    return reloads


@pytest.fixture
def source(file):
    file.write_text(text(1))
    return ConfigSource(file)


def test_an_untouched_or_merely_touched_file_is_not_reloaded(source, file):
    file.touch()
    assert poll(source, 5) == 0


def test_a_write_that_leaves_size_and_time_alone(source, file):
    before = file.stat()
    file.write_text(text(2))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (poll(source, 5), port(source)) == (1, 2)


def test_an_editor_that_renames_and_leaves_a_gap(source, file):
    file.rename(file.with_suffix(".bak"))
    poll(source, 1)
    file.with_suffix(".new").write_text(text(2))
    file.with_suffix(".new").rename(file)
    assert (poll(source), port(source), source.error) == (1, 2, None)


def test_kubernetes_swaps_a_symlink(file):
    def publish(version):
        folder = file.with_name(f"..v{version}")
        folder.mkdir()
        (folder / file.name).write_text(text(version))
        file.with_name("..new").symlink_to(folder.name)
        file.with_name("..new").replace(file.with_name("..data"))

    publish(1)
    file.symlink_to(f"..data/{file.name}")
    source = ConfigSource(file)
    publish(2)
    assert (poll(source), port(source)) == (1, 2)


def test_a_file_in_mid_write_is_not_loaded_even_where_it_is_valid(source, file):
    for part in ("", text(3), text(30), text(300)):
        file.write_text(part)
        assert (poll(source, 1), port(source)) == (0, 1)
    assert (poll(source, 1), port(source)) == (1, 300)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (None, "No such file"),
        ("", "is empty"),
        ("models: [", "not valid YAML"),
        (text(2) + "listen: 9", "changing `listen` from 127.0.0.1:8000 to 127.0.0.1:9 needs a"),
    ],
)
def test_a_bad_file_is_reported_once_and_the_old_config_stays(source, file, content, expected):
    file.unlink() if content is None else file.write_text(content)
    assert (poll(source, 6), port(source)) == (1, 1)
    assert expected in source.error
    file.write_text(text(1))
    assert (poll(source), source.error) == (1, None)


def test_a_key_file_is_watched_too_even_before_it_exists(source, file):
    file.write_text(text(1) + "    key_file: key")
    poll(source)
    assert "cannot read" in source.error
    for key in ("first", "second"):
        file.with_name("key").write_text(key)
        assert (poll(source), source.config.models["big"].key) == (1, key)
