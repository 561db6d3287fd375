import os
import signal
import subprocess
import sys

import pytest

from fxlathe.checkpoints import atomic
from fxlathe.checkpoints.atomic import replacing
from support.faults import disk_full_after, one_line_error

HALF_WRITTEN = """
import sys
from fxlathe.checkpoints.atomic import replacing
with replacing(sys.argv[1]) as staged:
    staged.mkdir()
    (staged / "part").write_text("half")
    print(flush=True)
    input()
"""


def write_folder(target, text):
    with replacing(target) as staged:
        staged.mkdir()
        (staged / "part").write_text(text)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_a_killed_writer_leaves_the_earlier_output_and_the_next_one_tidies_up(tmp_path, ending):
    target = tmp_path / "out[1]"
    write_folder(target, "earlier")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    restore = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    with subprocess.Popen(
        [sys.executable, "-c", restore + HALF_WRITTEN, target], **pipes
    ) as writer:
        writer.stdout.readline()
        write_folder(target, "beside it")
        assert len(names(tmp_path)) == 2, "a running writer's files must be left alone"
        writer.send_signal(ending)
        writer.wait()
    assert (target / "part").read_text() == "beside it"
    write_folder(target, "later")
    assert names(tmp_path) == ["out[1]"]


def test_a_full_disk_changes_nothing(tmp_path):
    write_folder(tmp_path / "out", "earlier")
    with disk_full_after(4), one_line_error("cannot write .*out: .*Nothing was changed", OSError):
        write_folder(tmp_path / "out", "too long")
    assert (names(tmp_path), (tmp_path / "out/part").read_text()) == (["out"], "earlier")


def test_without_an_exchange_call_the_folder_is_replaced_or_put_back(tmp_path, monkeypatch):
    monkeypatch.setattr(atomic, "_exchange", lambda *_: False)
    write_folder(tmp_path / "out", "earlier")
    write_folder(tmp_path / "out", "later")
    assert (names(tmp_path), (tmp_path / "out/part").read_text()) == (["out"], "later")
    rename = os.replace

    def interrupted(source, target):
        if source.name == "new":
            raise KeyboardInterrupt
        rename(source, target)

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write_folder(tmp_path / "out", "last")
    assert (names(tmp_path), (tmp_path / "out/part").read_text()) == (["out"], "later")


def test_links_and_permissions_stay_and_pipes_are_refused(tmp_path):
    (tmp_path / "real").write_text("earlier")
    (tmp_path / "real").chmod(0o640)
    (tmp_path / "link").symlink_to("real")
    with replacing(tmp_path / "link") as staged:
        staged.write_text("later")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "real").read_text() == "later"
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o640
    os.mkfifo(tmp_path / "pipe")
    with one_line_error("device or a pipe"):
        write_folder(tmp_path / "pipe", "")
