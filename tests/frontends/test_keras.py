"""The Keras optimizers against Keras's own, variable by variable."""

import inspect

import pytest
import torch
from torch.testing import assert_close

from helpers import assert_identical, assert_within_one_ulp
from keras_cases import (
    CASES,
    CLASSES,
    EVERYTHING,
    SHAPES,
    STAGES,
    Run,
    assert_same,
    compare,
    fused,
    keras,
    make,
    pair,
    values,
)

pytestmark = pytest.mark.filterwarnings("ignore:Gradients do not exist")


@pytest.mark.parametrize("case", CASES)
def test_formulas(case, keras_device):
    compare(*pair(case))


@pytest.mark.parametrize("name", CLASSES)
def test_arguments_and_defaults_are_those_of_keras(name):
    ours, oracle = (getattr(module, name)(name="same") for module in (fused, keras.optimizers))
    assert isinstance(ours, getattr(keras.optimizers, name))
    assert ours.get_config() == oracle.get_config()
    # Ftrl divides a difference of roots by the small default rate, which magnifies rounding.
    compare(Run(ours), Run(oracle), steps=2, limit=2e-4 if name == "Ftrl" else 2e-5)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("case", CLASSES)
def test_stages_with_missing_gradients(case, stage):
    runs = pair(case, **STAGES[stage])
    for run in runs:
        run.optimizer.exclude_from_weight_decay(var_list=run.variables[:1], var_names=["v2"])
    compare(*runs, steps=7, skips={0: [3], 2: [1], 3: [0, 1], 5: [1, 4]})


@pytest.mark.parametrize("stage", ["accumulation", "everything"])
@pytest.mark.parametrize("case", ["AdamW", "Nadam", "Adafactor"])
def test_stages_on_each_back_end(case, stage, keras_device):
    compare(*pair(case, **STAGES[stage]), steps=7, skips={1: [0]})


@pytest.mark.parametrize("case", CLASSES)
def test_stateless_apply(case):
    ours, oracle = pair(case, **EVERYTHING)
    compare(ours.built(), oracle, steps=6, skips={3: [0]}, method="stateless_apply")


@pytest.mark.parametrize("case", CLASSES)
def test_one_apply_is_one_call_of_the_op(case, monkeypatch):
    calls = []
    monkeypatch.setattr(torch.ops.fused_optim, "step", lambda rule, *rest: calls.append(rule))
    run = Run(make(fused, case, **EVERYTHING))
    run.apply(run.grads())
    assert len(calls) == 1
    assert_identical(values(run.variables), values(Run(None).variables))


@pytest.mark.parametrize("accumulation", [None, 2])
@pytest.mark.parametrize("case", ["SGD-momentum", "AdamW", "Adafactor"])
@pytest.mark.parametrize(
    "rate", [keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5), lambda: 0.03], ids=type
)
def test_schedules_and_callables(case, rate, accumulation):
    compare(*pair(case, learning_rate=rate, gradient_accumulation_steps=accumulation))


def test_hyperparameters_can_change_between_calls():
    runs = pair("SGD-momentum")
    for name, value in [
        ("learning_rate", 0.2),
        ("weight_decay", 0.5),
        ("clipvalue", 0.3),
        ("clipnorm", 4.0),
        ("momentum", 0.0),
    ]:
        compare(*runs, steps=1)
        for run in runs:
            setattr(run.optimizer, name, value)
    compare(*runs, steps=1)


def test_constraints_follow_the_average():
    runs = pair("Adam", **EVERYTHING)
    for run in runs:
        run.variables[0].constraint = keras.constraints.NonNeg()
        run.variables[3].constraint = keras.constraints.MaxNorm(0.5)
    compare(*runs, steps=7, skips={0: [0], 5: [3]})


@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["plain", "everything"])
@pytest.mark.parametrize("case", ["Adam", "Nadam", "Adafactor"])
def test_variables_overwritten_by_their_gradient(case, options):
    runs = pair(case, **options)
    for run in runs:
        run.variables[0].overwrite_with_gradient = run.variables[1].overwrite_with_gradient = True
    compare(*runs, steps=7, skips={1: [0], 4: [2, 3, 4]})


def test_any_subset_of_the_variables_in_any_order():
    runs = [run.built() for run in pair("Adam", **EVERYTHING)]
    for chosen in ([3, 0], [1, 0, 4], [4, 3, 2, 1, 0], [2]):
        grads = runs[0].grads()
        for run in runs:
            run.optimizer.apply_gradients([(grads[i], run.variables[i]) for i in chosen])
        assert_same(*runs)


def test_gradients_may_be_arrays_or_variables():
    ours, oracle = pair("Adam")
    grads = ours.grads()
    ours.apply([grads[0].cpu().numpy(), keras.Variable(grads[1]), *grads[2:]])
    oracle.apply(grads)
    assert_same(ours, oracle)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
@pytest.mark.parametrize("case", ["RMSprop-momentum", "Nadam", "Adafactor-tuned"])
def test_other_dtypes_against_float32(case, dtype):
    ours, oracle = Run(make(fused, case), dtype), Run(make(keras.optimizers, case))
    for variable, twin in zip(ours.variables, oracle.variables, strict=True):
        twin.assign(variable)
    grads = ours.grads()
    ours.apply(grads)
    oracle.apply([grad.float() for grad in grads])
    for actual, expected in zip(values(ours.variables), values(oracle.variables), strict=True):
        assert actual.dtype == getattr(torch, dtype)
        assert_within_one_ulp(actual, expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["SGD", "Adam", "Lion", "Lamb"])
def test_updates_below_the_last_place_add_up_unless_the_config_says_not(name, dtype):
    def distance(optimizer):
        variable = keras.Variable(torch.ones(4096), dtype=dtype)
        for _ in range(100):
            optimizer.apply([torch.ones(4096).to(variable.value)], [variable])
        return (1 - variable.value.double()).mean().item()

    assert distance(getattr(fused, name)(1e-4)) == pytest.approx(1e-2, rel=0.05)
    config = keras.optimizers.serialize(getattr(fused, name)(1e-4, stochastic_rounding=False))
    assert distance(keras.optimizers.deserialize(config)) == 0
    with pytest.raises(ValueError, match="True or False"):
        getattr(fused, name)(stochastic_rounding="no")


@pytest.mark.parametrize(
    ("name", "options", "grad", "expected"),
    [
        ("SGD", {"global_clipnorm": 1.0}, [torch.inf, 1.0], [torch.nan, 1.0]),
        ("SGD", {"global_clipnorm": 1.0}, [1e30, 1.0], [0.99, 1.0]),
        ("SGD", {"clipnorm": 1.0}, [1e30, 1.0], [0.99, 1.0]),
        ("Ftrl", {"learning_rate": 0.0}, [1.0], [1.0]),
        ("Lion", {}, [torch.nan, 1.0], [torch.nan, 0.999]),
        ("Adafactor", {"epsilon_1": 1e-15}, [[0.0, 0.0], [0.0, 1.0]], [[1.0, 1.0], [1.0, 0.999]]),
    ],
)
def test_documented_extremes(name, options, grad, expected):
    variable = keras.Variable(keras.ops.ones_like(grad))
    getattr(fused, name)(**options).apply([grad], [variable])
    assert_close(variable.value.cpu(), torch.tensor(expected), equal_nan=True)


def test_replaced_tensors_are_the_ones_updated():
    ours, oracle = pair("Adam")
    compare(ours, oracle, steps=1)
    for variable in ours.everything():
        variable._value = torch.nn.Parameter(variable.value.detach().clone(), requires_grad=False)
    compare(ours, oracle, steps=1)


def test_a_missing_gradient_warns_and_a_repeated_variable_is_refused():
    run = Run(fused.SGD())
    for _ in range(2):
        with pytest.warns(UserWarning, match="Gradients do not exist.*v1"):
            run.apply(run.grads(skip=[1]))
    with pytest.raises(RuntimeError, match=r"variable 'v0'.*once"):
        run.optimizer.apply(run.grads()[:1] * 2, run.variables[:1] * 2)


def test_a_device_without_kernels_gets_the_code_of_keras(monkeypatch):
    monkeypatch.setattr(torch.ops.fused_optim, "step", None)
    with keras.device("meta"):
        run = Run(fused.Adam())
        run.apply(run.grads())
    assert len(run.optimizer.variables) == 2 + 2 * len(SHAPES)


class TestLossScale:
    @staticmethod
    def wrapped(ours, oracle):
        options = {"initial_scale": 4.0, "dynamic_growth_steps": 2}
        return (
            Run(fused.LossScaleOptimizer(ours, **options)),
            Run(keras.optimizers.LossScaleOptimizer(oracle, **options)),
        )

    @pytest.mark.parametrize("method", ["apply", "stateless_apply"])
    @pytest.mark.parametrize("inner", [fused, keras.optimizers], ids=["fused", "stock"])
    def test_skips_shrinks_and_grows(self, inner, method, keras_device):
        # With a scale factor of its own, which must not be applied as well.
        options = {**EVERYTHING, "weight_decay": None}
        ours, oracle = self.wrapped(
            make(inner, "Lamb", **options), make(keras.optimizers, "Lamb", **options)
        )
        for run in (ours, oracle):
            run.variables[4].overwrite_with_gradient = True
            run.built()
        for poison in (0, torch.inf, 0, 0, 0, torch.nan, 0, 0):
            grads = ours.grads(skip=[2])
            grads[3][-1, -1] += poison
            getattr(ours, method)(grads)
            oracle.apply(grads)
            assert_same(ours, oracle)
        assert int(ours.optimizer.iterations) == 3

    def test_builds_itself_and_unscales_in_the_update(self):
        run = Run(fused.LossScaleOptimizer(fused.SGD(1.0), initial_scale=8.0))
        before, grads = values(run.variables), run.grads()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            run.apply(grads)
        assert "aten::div" not in {event.name for event in profile.events()}
        assert_close(values(run.variables), [a - b / 8 for a, b in zip(before, grads, strict=True)])

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
    def test_huge_gradients_are_finite(self, dtype, keras_device):
        huge = torch.full((1,), torch.finfo(dtype).max, dtype=dtype, device=keras_device)
        check = fused.LossScaleOptimizer(fused.SGD()).check_finite
        assert check([huge.expand(100), huge, huge[:0], None])
        assert not check([huge, huge * 2])


class TestSubclasses:
    @staticmethod
    def halving(module, hook):
        """Subclasses that halve the gradient, each in another place."""
        methods = {
            "update_step": lambda self, grad, *rest: module.Lamb.update_step(self, grad / 2, *rest),
            "_clip_gradients": lambda self, grads: [grad / 2 for grad in grads],
            "apply": lambda self, grads, trainable_variables: module.Lamb.apply(
                self, [(grad / 2).clamp(-0.1, 0.1) for grad in grads], trainable_variables
            ),
        }
        mixin = type("Mixin", (), {hook: methods[hook]})
        return type("Halving", (mixin, module.Lamb), {})(0.05, weight_decay=0.1)

    @pytest.mark.parametrize("hook", ["update_step", "_clip_gradients", "apply"])
    def test_overridden_methods_run(self, hook):
        compare(Run(self.halving(fused, hook)), Run(self.halving(keras.optimizers, hook)))
        compare(*TestLossScale.wrapped(*(self.halving(m, hook) for m in (fused, keras.optimizers))))

    @pytest.mark.parametrize("scaled", [False, True])
    @pytest.mark.parametrize("name", ["Lamb", "Adafactor"])
    def test_any_method_that_keras_calls_in_apply_may_be_overridden(self, name, scaled):
        def calls(module, hooks):
            """Which of `hooks` run, in subclasses that override them all."""
            seen = set()

            def watching(base):
                def spy(hook):
                    return lambda *args, **kwargs: (
                        seen.add(hook) or getattr(base, hook)(*args, **kwargs)
                    )

                own = [hook for hook in hooks if inspect.isfunction(getattr(base, hook, None))]
                return type("Watching", (base,), {hook: spy(hook) for hook in own})

            optimizer = watching(getattr(module, name))(0.05, **EVERYTHING)
            run = Run(watching(module.LossScaleOptimizer)(optimizer) if scaled else optimizer)
            run.built()
            for step in range(6):
                if step == 1:  # the first call fills caches
                    seen.clear()
                run.apply(run.grads())
            return seen

        names = {*dir(getattr(keras.optimizers, name)), *dir(keras.optimizers.LossScaleOptimizer)}
        hooks = calls(keras.optimizers, {each for each in names if not each.startswith("__")})
        assert {"_filter_empty_gradients", "_overwrite_model_variables_with_average_value"} < hooks
        assert [hook for hook in hooks if not calls(fused, [hook])] == []

    def test_a_subclass_that_leaves_the_update_alone_stays_fused(self, monkeypatch):
        class Logged(fused.Adam):
            def build(self, variables):
                super().build(variables)

            def describe(self):
                return self.name

        monkeypatch.setattr(keras.optimizers.Adam, "update_step", None)
        run = Run(Logged())
        run.apply(run.grads())
        assert int(run.optimizer.iterations) == 1

    def test_update_step_replaced_on_an_instance(self):
        run, seen = Run(fused.Adam()), []
        run.optimizer.update_step = lambda grad, variable, rate: seen.append(variable.name)
        run.apply(run.grads())
        assert seen == [variable.name for variable in run.variables]


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda grads: [*grads[:3], grads[3].T, grads[4]], RuntimeError, "variable 'v3'.*shape"),
        (lambda grads: [grads[0][0], *grads[1:]], ValueError, "variable 'v0'.*shape"),
        (lambda grads: [*grads[:4], grads[4].int()], RuntimeError, "dtype"),
        (lambda grads: grads[:-1], ValueError, "4 gradients for 5 variables"),
        (lambda grads: [None] * 5, ValueError, "No gradients"),
    ],
    ids=["shape", "overwritten-shape", "dtype", "too-few", "none"],
)
def test_bad_gradients_change_nothing(spoil, error, message, scaled):
    optimizer = make(fused, "Nadam", **EVERYTHING)
    run = Run(fused.LossScaleOptimizer(optimizer) if scaled else optimizer)
    run.variables[0].overwrite_with_gradient = True
    run.apply(run.grads())
    before = run.state()
    with pytest.raises(error, match=message):
        run.apply(spoil(run.grads()))
    assert_identical(run.state(), before)


@pytest.mark.parametrize("scaled", [False, True])
def test_unknown_or_missing_variables(scaled):
    run = Run(fused.LossScaleOptimizer(fused.SGD()) if scaled else fused.SGD())
    with pytest.raises(ValueError, match="build"):
        run.optimizer.apply(run.grads())
    with pytest.raises(ValueError, match="Unknown variable"):
        run.built().optimizer.apply(run.grads(), Run(None).variables)
