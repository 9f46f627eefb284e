"""DeepSpeed and FSDP1 on two gloo ranks, in one job. scripts/engine_matrix.py tries every mix."""

import contextlib

import pytest

from helpers.engine_runs import run_checks
from helpers.gloo_ranks import run_ranks

EVERY_OP, BACKWARD = {"mode": "every_op"}, {"fault": "backward"}
ON_GLOO = [
    ("skips", "zero1 bf16 wide accumulate", {"given": False}),
    ("skips", "zero2 fp16 offload direct accumulate", BACKWARD),
    ("skips", "zero3 bf16 offload", EVERY_OP),
    ("skips", "zero2 accelerate accumulate", {}),
    ("skips", "fsdp1 accelerate bf16", EVERY_OP | {"given": False}),
    ("skips", "fsdp1 orig trainer accumulate", BACKWARD),
    ("skips", "fsdp2 trainer", {}),
    ("raises", "zero1", BACKWARD),
    ("warns", "zero2", {}),
    ("goes_on_after_raising", "zero2 accumulate", {}),
    ("finds_its_scale", "zero2 fp16", {}),
    ("finds_its_scale", "fsdp1 orig keep fp16", {}),
    ("observes", "zero3 trainer accumulate", {}),
    ("observes", "fsdp1 bf16 accumulate", {}),
    ("proves_a_spike", "zero2", {}),
    ("proves_a_spike", "fsdp1", {"action": "warn"}),
    ("is_quiet_by_default", "zero3 bf16", {}),
    ("is_quiet_by_default", "fsdp1", {}),
    ("saves_the_guilty_call", "fsdp1", {}),
    ("balances", "zero2", {}),
    ("refuses_fake_quant", "fsdp1", {}),
    ("refuses_a_pipeline", "zero0", {}),
]
#: Each list is a job of one rank.
ON_NCCL = [
    [("skips", "zero1 fp16 accumulate", {}), ("finds_its_scale", "zero1 fp16", EVERY_OP)],
    [("skips", "zero2 fp16 offload", EVERY_OP), ("finds_its_scale", "zero2 fp16", {})],
    [("skips", "zero3 fp16", BACKWARD), ("finds_its_scale", "zero3 fp16", {})],
    [("observes", "zero3 bf16 offload accumulate", {}), ("warns", "zero3 bf16", {})],
    [("observes", "zero2 fp16", {}), ("raises", "zero1 bf16 wide", {})],
    [("skips", "zero3 trainer bf16", {}), ("skips", "zero2 accelerate fp16", {})],
    [("skips", "fsdp1 bf16 accumulate", EVERY_OP), ("finds_its_scale", "fsdp1 orig fp16", {})],
    [("skips", "fsdp1 orig fused", {"decide": "late"}), ("skips", "fsdp1 fused", BACKWARD)],
    [("observes", "fsdp1 orig bf16", {}), ("warns", "fsdp1 offload", {})],
    [("skips", "fsdp1 trainer bf16", {}), ("skips", "fsdp1 orig accelerate", {})],
    [("skips", "fsdp1 orig lightning", {}), ("skips", "zero3 lightning accumulate", {})],
    [("is_quiet_by_default", "zero2 bf16", {}), ("fine_tunes_and_resumes", "zero3 trainer", {})],
    [("proves_a_spike", "zero3 bf16", {"action": "warn"}), ("proves_a_spike", "fsdp1", {})],
]


def name_of(check):
    return " ".join([*check[:2], *map(str, check[2].values())])


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    """By check and rank."""
    with contextlib.chdir(folder := tmp_path_factory.mktemp("engines")):
        by_rank = run_ranks(2, run_checks, folder, ON_GLOO, "gloo", backend=None, seconds=280)
    return dict(zip(map(name_of, ON_GLOO), zip(*by_rank, strict=True), strict=True))


@pytest.mark.parametrize("name", [name_of(check) for check in ON_GLOO])
def test_on_gloo(failures, name):
    assert not any(failures[name]), "\n".join(filter(None, failures[name]))


@pytest.mark.gpu
@pytest.mark.parametrize("checks", ON_NCCL, ids=lambda checks: ", ".join(map(name_of, checks)))
def test_on_nccl(checks, tmp_path):
    [failures] = run_ranks(1, run_checks, tmp_path, checks, "nccl", backend=None)
    assert not any(failures), "\n".join(filter(None, failures))
