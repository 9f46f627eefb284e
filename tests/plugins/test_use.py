"""`use: module:Class`."""

import sys
from pathlib import Path

import pytest

import opwatch
from helpers.commands import cli  # noqa: F401
from helpers.packages import own_imports  # noqa: F401
from helpers.support import read_events
from opwatch.config import load_config

PLUGIN = """\
import pydantic

import opwatch

HOME = {home!r}


class Mine:
    home = HOME

    class Config(pydantic.BaseModel):
        fail_at: int = -1

    def __init__(self, config, context):
        self.config, self.context = config, context

    @opwatch.hookimpl
    def on_step_end(self, step):
        self.context.log.info("seen", share=1 / (step.index - self.config.fail_at))
"""
TRAIN = """\
import torch

model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
"""
pytestmark = pytest.mark.usefixtures("own_imports")


def write(path, text=None):
    path = Path(path).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(PLUGIN.format(home=path.parent.name) if text is None else text)
    return path


def config(use="my_file:Mine", path="conf/watch.yaml"):
    write(path, f"run_dir: run\nplugins:\n  mine:\n    use: {use}\n")
    return path


def loaded(*arguments):
    return load_config(config(*arguments)).plugins["mine"].plugin_class


def test_the_order_of_the_search(tmp_path):
    write("my_file.py")
    assert loaded().home == tmp_path.name
    sys.path.append(str(write("library/my_file.py").parent))
    assert loaded().home == "library"
    write("conf/my_file.py")
    assert loaded().home == "conf"
    write("other/my_file.py")
    assert loaded("my_file:Mine", "other/watch.yaml").home == "other"
    assert __import__("my_file").HOME == "library"


def test_a_file_shadows_no_module():
    write("conf/json.py")
    path, json = [*sys.path], sys.modules["json"]
    assert loaded("json:Mine").home == "conf"
    assert (sys.path, sys.modules["json"]) == (path, json)


def test_a_subfolder_and_neighbours():
    write("conf/neighbour.py")
    write("conf/plugins/base.py", "from neighbour import Mine")
    write("conf/plugins/mine.py", "from .base import Mine")
    assert loaded("plugins.mine:Mine").home == "conf"


@pytest.mark.parametrize(
    ("use", "source", "words"),
    [
        ("my_fil:Mine", None, "there is no my_fil.py in CONF, on the import path or in the work"),
        ("my_file:Mien", None, "CONF/my_file.py has no class 'Mien'; did you mean 'Mine'?"),
        ("my_file:HOME", None, "my_file:HOME is not a class"),
        ("my_file.py:Mine", None, "should be a module and a class, like my_file:Mine"),
        ("./a/b.py:Mine", None, "should be a module and a class, like a.b:Mine"),
        ("my_file.Mine", None, "write `use: my_file:MyPlugin`"),
        ("my_file:Mine", "\nclass Mine(:", "SyntaxError: invalid syntax (CONF/my_file.py:2)"),
        ("my_file:Mine", "\nimport absent", "No module named 'absent' (CONF/my_file.py:2)"),
        ("my_file:Mine", "import json\njson.loads('')", "(char 0) (CONF/my_file.py:2)"),
        ("my_file:Mine", "class Mine: ...", "Mine needs `def __init__(self, config, context)`"),
        ("my_file:Mine", PLUGIN.replace("fail_at:", "on_error:"), "the option 'on_error'"),
        ("my_file:Mine", PLUGIN.replace("hookimpl", "hookimpl(wrapper=True)"), "is a wrapper"),
    ],
)
def test_check_names_a_mistake_and_its_line(cli, use, source, words):  # noqa: F811
    folder = write("conf/my_file.py", source and source.format(home="")).parent
    status, _, err = cli("check", config(use))
    assert status == 2
    assert err.startswith("opwatch: conf/watch.yaml:4: plugins.mine: ")
    assert words.replace("CONF", str(folder)) in err


def test_options_are_checked(cli):  # noqa: F811
    write("conf/my_file.py")
    assert cli("check", config())[:2] == (0, "conf/watch.yaml is valid; plugins: mine\n")
    for setting, words in [
        ("mine.fail_at=soon", "plugins.mine.fail_at: should be a whole number"),
        ("mine.on_error=disabled", "plugins.mine.on_error: should be 'raise' or 'disable'"),
        ("mine.on_eror=disable", "did you mean 'on_error'?"),
        ("my_file:Mine={}", "like `mine: {use: my_file:Mine}`"),
    ]:
        assert words in cli("check", config(), "--set", f"plugins.{setting}")[2]


def test_run_shows_a_plugins_traceback_or_goes_on(cli):  # noqa: F811
    file = write("conf/my_file.py")
    write("train.py", TRAIN)
    run = ["run", "-c", config(), "--set", "plugins.mine.fail_at=1"]
    status, _, err = cli(*run, "train.py")
    assert status == 1
    assert f'File "{file}", line 19, in on_step_end' in err
    assert "the plugin 'mine' failed in on_step_end at step 1: ZeroDivisionError" in err

    status, _, err = cli(*run, "--set", "plugins.mine.on_error=disable", "train.py")
    assert status == 0
    assert "division by zero. Training goes on without it" in err
    assert read_events("run", "end")[-1]["steps"] == 3
    resolved = read_events("run", "start")[-1]["config"]["plugins"]
    assert resolved == {"mine": {"use": "my_file:Mine", "on_error": "disable", "fail_at": 1}}


def test_the_script_and_the_config_share_one_module(cli):  # noqa: F811
    write("conf/my_file.py", PLUGIN.format(home="") + "\nprint('imported')")
    write("conf/train.py", f"import my_file\n{TRAIN}")
    assert cli("run", "-c", config(), "conf/train.py")[:2] == (0, "imported\n")


def test_a_script_that_names_itself_runs_once(cli):  # noqa: F811
    entering = f"print('ran')\nopwatch.Monitor({config('train:Mine')!r})"
    write("conf/train.py", PLUGIN.format(home="") + entering)
    write("empty.yaml", "")
    assert cli("run", "-c", "empty.yaml", "conf/train.py")[:2] == (0, "ran\n")


def test_reading_a_run_does_not_import_its_plugin(cli):  # noqa: F811
    write("my_file.py")
    with opwatch.Monitor(config()):
        exec(TRAIN, {})
    for name in [name for name in sys.modules if name.endswith("my_file")]:
        del sys.modules[name]
    write("my_file.py", "open('imported', 'w').close()")
    sys.path.append(str(Path.cwd()))
    status, out, _ = cli("report", "run")
    assert (status, "mine" in out) == (0, True)
    assert cli("query", "run", "SELECT count(*) FROM events")[0] == 0
    assert not Path("imported").exists()
