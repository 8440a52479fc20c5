"""The distillation, GKD, ORPO, CPO and online DPO trainers, patched, against their own logs."""

import inspect

import pytest
import trl

import fastpref
from tests.support.own_losses import assert_same_logs, build, logs_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:fastpref has no effect")]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Distillation", {}),
        ("Distillation", {"beta": 0.3, "lora": True, "teachers": 3}),
        ("GKD", {"beta": 0.3}),
        ("GKD", {"beta": 0.0, "family": "gemma2"}),
        ("ORPO", {"family": "granite"}),
        ("CPO", {"family": "gemma2"}),
        ("CPO", {"family": "mixtral", "loss_type": "simpo", "cpo_alpha": 0.0, "lora": True}),
        ("OnlineDPO", {}),
        ("OnlineDPO", {"lora": True}),
    ],
    ids=str,
)
def test_the_logs_are_the_stock_trainer_s(tmp_path, kind, options):
    if "teachers" in options and "_multi_teacher" not in inspect.getsource(trl.DistillationTrainer):
        pytest.skip("this release has one teacher")
    stock = logs_of(build(kind, tmp_path, **options))
    for pack in (False, True):
        assert_same_logs(logs_of(fastpref.trl.patch(build(kind, tmp_path, **options), pack=pack)), stock, packed=pack)


def test_a_subclass_that_would_lose_its_method_is_refused(tmp_path):
    own = type("Own", (), {"generalized_jsd_loss": staticmethod(lambda **arguments: 0)})
    with pytest.raises(ValueError, match=r"its own generalized_jsd_loss. Call fastpref.hf"):
        fastpref.trl.patch(build("GKD", tmp_path, base=own))


@pytest.mark.parametrize(
    "name", ["gold.GOLDTrainer", "sdft.SDFTTrainer", "server_distillation.ServerDistillationTrainer"]
)
def test_another_trainer_is_told_what_it_could_use(name):
    module, name = name.split(".")
    trainer = object.__new__(getattr(pytest.importorskip(f"trl.experimental.{module}"), name))
    with pytest.raises(TypeError, match=f"got {name}.*model_divergence_loss"):
        fastpref.trl.patch(trainer)
