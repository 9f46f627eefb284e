import re
import runpy
from pathlib import Path

import pandas as pd
import pytest

from helpers.support import ROOT


def test_the_auc_is_that_of_the_dumped_pairs(capsys):
    runpy.run_path(str(ROOT / "examples" / "click_model.py"), run_name="__main__")
    printed = [float(auc) for auc in re.findall(r"AUC (\S+)", capsys.readouterr().out)]
    frame = pd.read_parquet(next(Path("runs").glob("*/dump")))
    epochs = [epoch for _, epoch in frame.groupby(frame.step // 100)]
    for auc, epoch in zip(printed, epochs, strict=True):
        gaps = epoch.score[epoch.label == 1].to_numpy()[:, None] - [epoch.score[epoch.label == 0]]
        assert auc == pytest.approx((gaps > 0).mean() + (gaps == 0).mean() / 2, abs=6e-4)
        assert epoch.id.tolist() == epochs[0].id.tolist()
    assert printed[0] < printed[-1] > 0.8
    assert set(frame.history.map(len)) == set(range(12))
