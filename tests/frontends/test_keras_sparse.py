"""Sparse gradients in the Keras optimizers give what the equal dense ones do."""

import pytest
import torch
from torch.testing import assert_close

from helpers import assert_identical
from keras_cases import (
    CASES,
    CLASSES,
    EVERYTHING,
    STAGES,
    Run,
    assert_same,
    fused,
    keras,
    make,
    values,
)

METHODS = ["apply", "stateless_apply"]
TABLE = [(5, 3, 2)]


def sparse(indices, entries, shape):
    return torch.sparse_coo_tensor(indices, entries, shape, check_invariants=False)


def three_rows(variable):
    return sparse([[0, 2, 4]], torch.randn(3, 3, 2), variable.shape).to(variable.value)


def any_entries(variable):
    """Unsorted, with duplicates, strided, at times empty, in any number of sparse dimensions."""
    shape = tuple(variable.shape)
    dims, count = (int(torch.randint(high, ())) for high in (len(shape) + 1, 7))
    indices = torch.zeros(dims, count, dtype=torch.long)
    for row, size in zip(indices, shape, strict=False):
        row.random_(size)
    return sparse(indices, torch.randn(count, *shape[dims:], 2)[..., 0], shape).to(variable.value)


def either_kind(variable):
    grad = any_entries(variable)
    return grad.to_dense() if torch.rand(()) < 0.3 else grad


def compare_with_dense(ours, oracle, gradient, method="apply", steps=5):
    ours.built()
    for _ in range(steps):
        grads = [gradient(variable) for variable in ours.variables]
        oracle.apply([grad.to_dense() for grad in grads])
        getattr(ours, method)(grads)
        assert_same(ours, oracle)


class Scatter(fused.Optimizer):
    """Adagrad, which also keeps each entry's last gradient. It handles both layouts alike."""

    def build(self, variables):
        super().build(variables)
        self.sums, self.last = self.add_optimizer_variables(variables, ["sum", "last"])
        self.layouts = set()

    def update_step(self, gradient, variable, learning_rate):
        index = self._get_variable_index(variable)
        self.layouts.add(gradient.layout)
        self.assign_add(self.sums[index], gradient * gradient)
        if gradient.is_sparse:
            self.assign(self.last[index], gradient)
        else:
            self.assign(self.last[index], gradient.where(gradient != 0, self.last[index].value))
        rates = learning_rate.value * (self.sums[index].value + 0.1).rsqrt()
        rates = rates.sparse_mask(gradient) if gradient.is_sparse else rates
        self.assign_sub(variable, gradient * rates)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("case", CASES)
def test_three_rows_of_five(case, method):
    runs = [Run(make(module, case), shapes=TABLE) for module in (fused, keras.optimizers)]
    compare_with_dense(*runs, three_rows, method)


@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["plain", "everything"])
@pytest.mark.parametrize("case", CASES)
def test_random_gradients(case, options):
    if case == "Adafactor":  # the default underflows where a row and a column are both untouched
        options = {**options, "epsilon_1": 1e-12}
    compare_with_dense(*(Run(make(fused, case, **options)) for _ in range(2)), either_kind)


@pytest.mark.usefixtures("keras_device")
@pytest.mark.parametrize("case", ["SGD", "Adagrad", "Adam"])
def test_on_each_back_end(case):
    runs = [Run(make(module, case, clipnorm=1.0)) for module in (fused, keras.optimizers)]
    compare_with_dense(*runs, any_entries)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "inner",
    [lambda: fused.SGD(0.5, 0.5), lambda: keras.optimizers.Lamb(0.5), lambda: Scatter(0.5)],
    ids=["fused", "stock", "scatter"],
)
def test_loss_scaling(inner, method):
    ours, oracle = (
        Run(module.LossScaleOptimizer(inner(), initial_scale=4.0, dynamic_growth_steps=3))
        for module in (fused, keras.optimizers)
    )
    compare_with_dense(ours, oracle, any_entries, method)
    # Each is finite, but their sum is not.
    grads = ours.grads()
    grads[1] = sparse([[3, 3]], torch.full((2,), 3e38), (37,)).to(grads[1])
    getattr(ours, method)(grads)
    oracle.apply([grad.to_dense() for grad in grads])
    assert_same(ours, oracle)
    assert float(ours.optimizer.dynamic_scale.value) == 4


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("stage", STAGES)
def test_a_users_scatter_optimizer(stage, method):
    ours, oracle = (Run(Scatter(0.1, **STAGES[stage])) for _ in range(2))
    compare_with_dense(ours, oracle, any_entries, method, steps=6)
    accumulates = "gradient_accumulation_steps" in STAGES[stage]
    assert ours.optimizer.layouts == {torch.strided if accumulates else torch.sparse_coo}


@pytest.mark.parametrize("name", CLASSES)
def test_a_subclass_can_pass_them_to_its_parent(name):
    class Subclass(getattr(fused, name)):
        def update_step(self, gradient, variable, learning_rate):
            super().update_step(gradient, variable, learning_rate)

    runs = [Run(cls(0.05), shapes=TABLE) for cls in (Subclass, getattr(keras.optimizers, name))]
    compare_with_dense(*runs, three_rows, steps=3)


@pytest.mark.parametrize(
    ("method", "expected"),
    [("assign", [1, 5, 1, 4]), ("assign_add", [1, 6, 1, 5]), ("assign_sub", [1, -4, 1, -3])],
)
def test_scatters_sum_duplicates_and_leave_the_rest(method, expected):
    variable = keras.Variable([1.0] * 4)
    getattr(Scatter(0.1), method)(variable, sparse([[1, 3, 1]], [2, 4, 3], (4,)))
    assert variable.value.tolist() == expected


BAD = [
    (sparse([[0, 0], [1, 19]], [1.0, 1.0], (17, 19)), RuntimeError, "index"),
    (sparse([[0, 1], [1, -1]], [1.0, 1.0], (17, 19)), RuntimeError, "index"),
    (sparse([[0], [1]], [1.0], (16, 19)), ValueError, "variable 'v3' has shape"),
]


@pytest.mark.parametrize(("value", "error", "message"), BAD, ids=["above", "negative", "shape"])
def test_bad_sparse_values_change_nothing(value, error, message):
    run = Run(Scatter(0.1, weight_decay=0.1)).built()
    before, grads = run.state(), run.grads()
    for method in (run.optimizer.assign, run.optimizer.assign_add, run.optimizer.assign_sub):
        with pytest.raises(error, match=message):
            method(run.variables[3], value)
    with pytest.raises(error, match=message):
        run.apply([*grads[:3], value, grads[4]])
    assert_identical(run.state(), before)


def test_fit_with_a_sparse_embedding():
    class Lookup(keras.layers.Layer):
        def __init__(self, sparse):
            super().__init__()
            self.table, self.sparse = self.add_weight(shape=(20, 4)), sparse

        def call(self, ids):
            return torch.nn.functional.embedding(ids.long(), self.table.value, sparse=self.sparse)

    ids, targets = torch.randint(20, (24,)), torch.randn(24, 1)
    results = []
    for module in (fused, keras.optimizers):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([Lookup(sparse=module is fused), keras.layers.Dense(1)])
        model(ids)
        model.compile(module.Adam(0.05, global_clipnorm=0.5), "mse")
        model.fit(ids, targets, batch_size=8, shuffle=False, verbose=0)
        assert model.layers[0].table.value.grad.is_sparse == (module is fused)
        results.append(values(model.variables))
    assert_close(*results)
