"""The line of the user's code that runs an op."""

from __future__ import annotations

import site
import sys
import sysconfig
import threading
from pathlib import Path
from types import CodeType, FrameType

import torch
import torch.nn.functional as F
from torch import nn

from opwatch import _torch

Line = tuple[CodeType, int]  # with a bytecode offset: the line number is costly, and rarely needed
Site = tuple[Line | None, Line | None]  # in the user's code, and in a library below it
NOWHERE: Site = (None, None)

#: Where PyTorch's commonest layers run their ops. These get the site of the layer's call with no
#: walk over the frames, even if a hook or a replaced `forward` lies in between.
LEAF_CODE: dict[type, CodeType | None] = {
    layer: getattr(function, "__code__", None)
    for layer, function in [
        (nn.Linear, nn.Linear.forward),
        (nn.Conv2d, _torch.conv2d_forward),
        (nn.BatchNorm2d, F.batch_norm),
        (nn.LayerNorm, F.layer_norm),
        (nn.ReLU, F.relu),
        (nn.Dropout, F.dropout),
    ]
}

_USER, _LIBRARY, _HIDDEN, _MODULE_CALL = range(4)
_PACKAGE = Path(__file__).parent.parent
_MODULE_CALL_FILE = str(_PACKAGE / "bus" / "calls.py")
_kinds = {_MODULE_CALL_FILE: _MODULE_CALL}


def _kind_of(filename: str) -> int:
    path = Path(filename)
    libraries = (*site.getsitepackages(), site.getusersitepackages())
    hidden = (Path(torch.__file__).parent, _PACKAGE)
    generated = filename.startswith(("<frozen", "<eval_with_key>"))
    if generated or any(path.is_relative_to(folder) for folder in hidden):
        kind = _HIDDEN
    elif "site-packages" in path.parts or any(path.is_relative_to(folder) for folder in libraries):
        kind = _LIBRARY
    else:
        kind = _HIDDEN if path.is_relative_to(sysconfig.get_path("stdlib")) else _USER
    _kinds[filename] = kind
    return kind


def is_users_class(kind: type) -> bool:
    """Whether it is from neither Python nor an installed package."""
    filename = getattr(sys.modules.get(kind.__module__), "__file__", None)
    if filename is None:
        return kind.__module__ == "__main__"  # as in a notebook
    return is_users_file(filename)


def is_users_file(filename: str) -> bool:
    return (_kinds[filename] if filename in _kinds else _kind_of(filename)) == _USER


def find_site(frame: FrameType | None, enclosing: Site | None) -> Site:
    """Walk outwards to the user's code, or to the module call whose site is `enclosing`."""
    library = None
    while frame is not None:
        code = frame.f_code
        kind = _kinds.get(code.co_filename)
        if kind is None:
            kind = _kind_of(code.co_filename)
        if kind == _USER:
            return (code, frame.f_lasti), library
        if kind == _MODULE_CALL and enclosing is not None:
            return enclosing if library is None else (enclosing[0], library)
        if kind == _LIBRARY and library is None:
            library = code, frame.f_lasti
        frame = frame.f_back
    return None, library


def own_site(frame: FrameType | None) -> Site | None:
    """The site of an op that the user's code calls directly, as a custom backward does."""
    if frame is not None:
        name = frame.f_code.co_filename
        if (_kinds[name] if name in _kinds else _kind_of(name)) == _USER:
            return (frame.f_code, frame.f_lasti), None
    return None


def stopped_at(error: BaseException | None) -> str | None:
    """The user's line that raised `error`, or without one the line that the main thread is at."""
    if error is None:
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        return user_line(find_site(frame, None))
    found, entry = None, error.__traceback__
    while entry is not None:
        if own_site(entry.tb_frame):
            found = entry.tb_frame.f_code, entry.tb_lasti
        entry = entry.tb_next
    return _text(found)


def user_line(where: Site) -> str | None:
    return _text(where[0] or where[1])  # the user's code may itself be an installed package


def library_line(where: Site) -> str | None:
    return _text(where[1]) if where[0] else None


def _text(line: Line | None) -> str | None:
    if line is None:
        return None
    code, offset = line
    number = next((n for start, end, n in code.co_lines() if start <= offset < end), None)
    return f"{code.co_filename}:{number or code.co_firstlineno}"
