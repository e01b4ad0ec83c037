"""The Keras optimizers in whole models: fit, files, and the page that describes them."""

import copy
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from keras_cases import CLASSES, EVERYTHING, assert_same, fused, keras, make, values

pytestmark = pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning")


class Trainee:
    """A compiled model that starts the same, and sees the same batches, every time."""

    def __init__(self, optimizer, dtype=None, **compile_options):
        keras.utils.set_random_seed(0)
        self.data = torch.randn(32, 6), torch.randn(32, 2)
        self.model = keras.Sequential(
            [
                keras.Input((6,)),
                keras.layers.Dense(8, "tanh", kernel_constraint="max_norm", dtype=dtype),
                keras.layers.Dense(2, dtype=dtype),
            ]
        )
        if dtype:
            self.model.dtype_policy = dtype
        self.model.compile(optimizer, "mse", **compile_options)

    def fit(self, **options):
        self.model.fit(*self.data, batch_size=11, epochs=2, shuffle=False, verbose=0, **options)
        return self

    def everything(self):
        return self.model.weights + self.model.optimizer.variables

    def state(self):
        return values(self.everything())


def build(module, name):
    if name == "LossScaleOptimizer":
        return module.LossScaleOptimizer(build(module, "Adam"), dynamic_growth_steps=4)
    rate = keras.optimizers.schedules.CosineDecay(0.05, 20)
    return make(module, name, learning_rate=rate, **{**EVERYTHING, "global_clipnorm": 0.5})


NAMES = [*CLASSES, "LossScaleOptimizer"]


@pytest.mark.parametrize("name", NAMES)
def test_fit_and_exchange_weights(name, tmp_path):
    modules = [fused, keras.optimizers]
    trained = [Trainee(build(module, name)).fit() for module in modules]
    assert_same(*trained)
    for source, other in zip(trained, reversed(modules), strict=True):
        source.model.save_weights(tmp_path / "model.weights.h5")
        target = Trainee(build(other, name))
        target.model.optimizer.build(target.model.trainable_variables)
        target.model.load_weights(tmp_path / "model.weights.h5")
        assert_same(target, source, limit=0)
        assert_same(target.fit(), source.fit())


@pytest.mark.parametrize("name", NAMES)
def test_a_saved_model_resumes_exactly(name, tmp_path):
    original, resumed = Trainee(build(fused, name)).fit(), Trainee(None)
    original.model.save(tmp_path / "model.keras")
    resumed.model = keras.saving.load_model(tmp_path / "model.keras")
    assert type(resumed.model.optimizer) is getattr(fused, name)
    assert_same(resumed.fit(), original.fit(), limit=0)


@pytest.mark.parametrize("name", ["Adam", "LossScaleOptimizer"])
def test_copies_keep_their_class(name):
    optimizer = build(fused, name)
    config = keras.optimizers.serialize(optimizer)
    for twin in (keras.optimizers.deserialize(config), copy.deepcopy(optimizer)):
        assert type(twin) is type(optimizer)


def test_mixed_precision_and_callbacks():
    def fit(module):
        trainee = Trainee(module.SGD(0.1, 0.9, use_ema=True), dtype="mixed_float16")
        assert isinstance(trainee.model.optimizer.inner_optimizer, module.SGD)
        schedule = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
        return trainee.fit(callbacks=[schedule, keras.callbacks.SwapEMAWeights(swap_on_epoch=True)])

    assert_same(fit(fused), fit(keras.optimizers), limit=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["AdamW", "LossScaleOptimizer"])
def test_a_compiled_train_step(name):
    compiled = Trainee(build(fused, name), jit_compile=True)
    assert_same(compiled.fit(), Trainee(build(keras.optimizers, name)).fit())


def test_the_examples_in_the_docs_run(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "keras.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert examples
    monkeypatch.chdir(tmp_path)
    for example in examples:
        exec(example, {"__name__": "example"})


def test_keras_is_imported_only_on_request_and_only_for_torch():
    program = """
import sys, types
import fused_optim
assert "keras" not in sys.modules
on_jax = types.SimpleNamespace(backend=types.SimpleNamespace(backend=lambda: "jax"))
for sys.modules["keras"] in (None, on_jax):
    try:
        import fused_optim.keras
    except ImportError as error:
        print(error)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    absent, other_backend = printed.splitlines()
    assert "fused_optim[keras]" in absent
    assert "its backend is jax" in other_backend
