import sysconfig

import pytest

from spectre.gateway.tools.demo import command as demo
from spectre.gateway.tools.demo import launch, llama_cpp, models
from spectre.gateway.tools.terminal import ToolError


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--drafter", "a.gguf", "--drafter-engine", "sglang"], "needs --drafter-engine llama.cpp"),
        (["--drafter", "a.gguf", "--drafter-engine", "vllm"], "needs --drafter-engine llama.cpp"),
        (["--drafter-engine", "vllm", "--drafter-plugin"], "the drafter is on vllm"),
        (["--drafter", "a.gguf", "--drafter-plugin"], "a plugin for SGLang"),
        (["--drafter-engine", "llama.cpp", "--drafter-plugin"], "a plugin for SGLang"),
    ],
)
def test_flags_that_do_not_go_together(capsys, words, message):
    with pytest.raises(SystemExit):
        demo.main(words)
    assert message in capsys.readouterr().err


def test_llama_server_is_taken_from_the_path_and_then_from_beside_python(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(tmp_path / "scripts"))
    with pytest.raises(ToolError, match="make llama"):
        llama_cpp.find_server()
    for folder in ("scripts", "path"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "llama-server").touch(0o755)
        assert llama_cpp.find_server() == str(tmp_path / folder / "llama-server")


def test_a_file_that_is_no_gguf(tmp_path):
    with pytest.raises(ToolError, match="No such file"):
        llama_cpp.find_gguf(str(tmp_path / "a.gguf"))
    (tmp_path / "a.gguf").write_text("version https://git-lfs")
    with pytest.raises(ToolError, match="is not a GGUF file"):
        llama_cpp.find_gguf(str(tmp_path / "a.gguf"))


def test_only_the_drafter_gets_the_drafter_plugin(tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "Server", lambda command, log, env, *_: env)
    found = dict.fromkeys(("target", "drafter"), models.Model("m", tmp_path, {}, 0))
    plan = launch.Launch(found, None, "auto", 8000, [0], [1], None, drafter_plugin=True)
    assert plan.start_engine("drafter", tmp_path)["SPECTRE_DRAFTER"] == "1"
    assert "SPECTRE_DRAFTER" not in plan.start_engine("target", tmp_path)
