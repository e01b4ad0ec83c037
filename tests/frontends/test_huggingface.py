"""`attach` against a stock Trainer: the same weights, and the same logged norms."""

import math
import re
import runpy

import pytest
import torch
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close
from torch.utils.data import StackDataset

import fused_optim
from tools.native_build import ROOT

accelerate = pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")

from fused_optim.huggingface import attach  # noqa: E402

# Adam ignores a gradient's scale, and so hides faults in clipping, unless eps is large.
ARGUMENTS = dict(
    max_steps=6,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    learning_rate=2e-2,
    adam_beta1=0.8,
    adam_beta2=0.9,
    adam_epsilon=1e-2,
    weight_decay=0.1,
    max_grad_norm=0.5,
    warmup_steps=2,
    logging_steps=1,
    save_strategy="no",
    use_cpu=True,
    disable_tqdm=True,
    report_to="none",
)


def make_model():
    torch.manual_seed(0)
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    )


@pytest.fixture
def make(tmp_path):
    rows = torch.randint(32, (44, 8))  # an epoch ends in a short window

    def make(cls=transformers.Trainer, model=None, **arguments):
        accelerate.state.AcceleratorState._reset_state(True)
        return cls(
            args=transformers.TrainingArguments(tmp_path, **ARGUMENTS | arguments),
            train_dataset=StackDataset(input_ids=rows, labels=rows),
            eval_dataset=StackDataset(input_ids=rows[:8], labels=rows[:8]),
            **model or {"model": make_model()},
        )

    yield make
    accelerate.state.AcceleratorState._reset_state(True)


def run(trainer, resume=None):
    trainer.train(resume)
    norms = [line["grad_norm"] for line in trainer.state.log_history if "grad_norm" in line]
    assert len(norms) == ARGUMENTS["max_steps"]
    return parameters_to_vector(trainer.model.parameters()).detach(), torch.tensor(norms)


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("limit", [0.5, 0])
def test_matches_a_stock_trainer_and_takes_the_norm_once(limit, make, monkeypatch):
    expected = run(make(max_grad_norm=limit))
    assert expected[1].min() > 0.5
    trainer = make(max_grad_norm=limit)
    attached = attach(trainer)
    monkeypatch.setattr(trainer.accelerator, "clip_grad_norm_", None)
    assert_same(run(trainer), expected)
    assert type(attached.optimizer) is fused_optim.AdamW


@pytest.mark.parametrize("saved_by_us", [True, False])
def test_resumes(saved_by_us, make, tmp_path):
    first = make(save_strategy="steps", save_steps=3)
    if saved_by_us:
        attach(first)
    whole, second = run(first), make()
    attach(second)
    resumed = run(second, str(tmp_path / "checkpoint-3"))
    assert_close(resumed, whole, **({"rtol": 0, "atol": 0} if saved_by_us else {}))


def test_a_step_that_fp16_skips_logs_no_finite_norm(make):
    def scaled():
        trainer = make(optim="adamw_torch")  # torch's fused one hides skips from the schedule
        # Accelerate makes a scaler only for a GPU. This one overflows at first.
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**127, backoff_factor=2.0**-120)
        trainer.accelerator.native_amp, trainer.accelerator.state._mixed_precision = True, "fp16"
        return trainer

    expected, ours = run(scaled()), scaled()
    attach(ours)
    weights, norms = run(ours)
    assert norms.isfinite().tolist() == expected[1].isfinite().tolist() == [False] + [True] * 5
    assert_close((weights, norms[1:]), (expected[0], expected[1][1:]), rtol=1e-2, atol=1e-3)


def test_arguments_are_read_at_each_run_of_a_search(make):
    trainer = make(model={"model_init": make_model}, learning_rate=1.0)
    attach(trainer)
    trainer.train()
    trainer.args.learning_rate = ARGUMENTS["learning_rate"]
    assert_same(run(trainer), run(make(model={"model_init": make_model})))


def test_a_subclass_keeps_its_own_clipping_and_decay_groups(make):
    class Own(transformers.Trainer):
        def get_decay_parameter_names(self, model):
            return ["transformer.ln_f.weight"]

        def _clip_grad_norm(self, model):
            return torch.nn.utils.clip_grad_norm_(model.parameters(), 5.0, norm_type=1)

    expected, ours = run(make(Own)), make(Own)
    attach(ours)
    assert_same(run(ours), expected)


def test_extras_are_reachable(make):
    trainer = make()
    attached = attach(trainer, ema_decay=0.5, state_dtype=torch.bfloat16)
    with pytest.raises(RuntimeError, match="not made its optimizer"):
        attached.optimizer  # noqa: B018
    weights, _ = run(trainer)
    with attached.optimizer.ema_weights():
        assert not torch.equal(parameters_to_vector(trainer.model.parameters()), weights)
    assert {each["exp_avg"].dtype for each in attached.optimizer.state.values()} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("SGD", {}),
        ("Adagrad", {"eps": 1e-10}),
        ("Adafactor", {"eps": (None, 1e-3)}),
        ("Lion", {"betas": (0.8, 0.9)}),
        ("LAMB", {"betas": (0.8, 0.9), "eps": 1e-2}),
    ],
)
def test_a_class_gets_only_the_arguments_that_are_meant_for_it(name, expected, make):
    trainer = make()
    attach(trainer, getattr(fused_optim, name))
    for group, decay in zip(trainer.create_optimizer().param_groups, (0.1, 0), strict=True):
        assert {key: group[key] for key in ("betas", "eps") if key in group} == expected
        assert (group["lr"], group["weight_decay"], group["max_grad_norm"]) == (2e-2, decay, 0.5)


class PassesOn(fused_optim.Lion):
    def __init__(self, params, **options):
        super().__init__(params, **options)


UNSET = dict(learning_rate=5e-5, adam_beta1=0.9, adam_beta2=0.999, adam_epsilon=1e-8)


@pytest.mark.parametrize(
    ("cls", "arguments", "expected"),
    [
        (fused_optim.AdamW, {}, {"lr": 5e-5, "betas": (0.9, 0.999), "eps": 1e-8}),
        (fused_optim.Lion, {}, {"lr": 5e-5, "betas": (0.9, 0.99)}),
        (PassesOn, {"adam_beta1": 0.0}, {"betas": (0.0, 0.99)}),
        (fused_optim.Adan, {}, {"betas": (0.98, 0.92, 0.99)}),
        (fused_optim.ADOPT, {}, {"betas": (0.9, 0.9999), "eps": 1e-6}),
        (fused_optim.AdEMAMix, {"adam_beta2": 0.95}, {"betas": (0.9, 0.95, 0.9999)}),
        (fused_optim.StableAdamW, {"adam_epsilon": 1e-3}, {"betas": (0.9, 0.99), "eps": 1e-3}),
        (fused_optim.MuonAdamW, {}, {"betas": (0.9, 0.95)}),
        (fused_optim.Prodigy, {}, {"lr": 1}),
        (fused_optim.Prodigy, {"learning_rate": 0.5}, {"lr": 0.5}),
    ],
)
def test_arguments_left_alone_yield_to_the_classs_defaults(cls, arguments, expected, make):
    trainer = make(**UNSET | arguments)
    attach(trainer, cls)
    group = trainer.create_optimizer().param_groups[-1]
    assert {key: group[key] for key in expected} == expected


CONSTANT = dict(lr_scheduler_type="constant", save_strategy="steps", save_steps=3)


def saved_weights(folder):
    return parameters_to_vector(transformers.GPT2LMHeadModel.from_pretrained(folder).parameters())


def test_schedule_free_ends_with_the_average_and_saves_it(make, tmp_path):
    pytest.importorskip("schedulefree")
    stock = make(**CONSTANT, optim="schedule_free_adamw")
    last, norms = run(stock)
    stock.optimizer.eval()
    average = parameters_to_vector(stock.model.parameters()).detach()
    assert (average - last).abs().max() > 1e-3

    def ours(resume=None, **arguments):
        attach(trainer := make(**CONSTANT | arguments), fused_optim.ScheduleFreeAdamW)
        return run(trainer, resume)

    assert_same(whole := ours(save_strategy="no"), (average, norms))
    assert_close(ours(), whole, rtol=0, atol=0)
    assert torch.equal(saved_weights(tmp_path / "checkpoint-6"), whole[0])
    assert_close(ours(str(tmp_path / "checkpoint-3")), whole, rtol=0, atol=0)


def test_schedule_free_keeps_the_best_model_as_it_was_evaluated(make):
    class OwnStep(transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            self.accelerator.backward(loss := self.compute_loss(model, inputs))
            return loss.detach()

    best = dict(load_best_model_at_end=True, metric_for_best_model="loss", greater_is_better=True)
    best |= dict(save_strategy="steps", save_steps=2, eval_strategy="steps", eval_steps=2)
    trainer = make(OwnStep, **best)
    attach(trainer, fused_optim.ScheduleFreeAdamW)
    weights, _ = run(trainer)
    assert trainer.state.best_global_step < ARGUMENTS["max_steps"]
    assert torch.equal(weights, saved_weights(trainer.state.best_model_checkpoint))
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric


def test_a_class_may_split_the_groups(make):
    class HeadApart(fused_optim.SGD):
        @classmethod
        def split_groups(cls, model, groups):
            head = model.lm_head.weight
            rest = [g | {"params": [p for p in g["params"] if p is not head]} for g in groups]
            return [*rest, {"params": [head], "lr": 0.0}]

    trainer = make(max_grad_norm=math.inf)
    attach(trainer, HeadApart)
    start = make_model()
    run(trainer)
    assert torch.equal(trainer.model.lm_head.weight, start.lm_head.weight)
    assert not torch.equal(trainer.model.transformer.wpe.weight, start.transformer.wpe.weight)


@pytest.mark.parametrize(
    ("arguments", "options", "text"),
    [
        ({}, {"lr": 1.0}, "learning_rate="),
        ({}, {"weight_decay": 1.0}, "weight_decay="),
        ({}, {"max_grad_norm": 1.0}, "max_grad_norm="),
        ({}, {"accumulation_steps": 2}, "gradient_accumulation_steps="),
        ({}, {"betas": (0.5, 0.5)}, "both betas and .*adam_beta1"),
        ({"optim": "adafactor"}, {}, "another optimizer"),
        ({"optim_args": "a=1"}, {}, "another optimizer"),
        ({}, {"cls": fused_optim.Adan}, "Adan's betas are not Adam's"),
        ({}, {"cls": fused_optim.Rprop}, "Rprop has no weight decay"),
        ({}, {"cls": torch.optim.AdamW}, "main classes"),
        ({}, {"cls": "AdamW"}, "main classes"),
    ],
)
def test_conflicts_are_refused_and_change_nothing(arguments, options, text, make):
    trainer = make(**arguments)
    before = dict(vars(trainer)), trainer.callback_handler.callback_list
    with pytest.raises((TypeError, ValueError), match=text):
        attach(trainer, **options)
    assert (vars(trainer), trainer.callback_handler.callback_list) == before


def test_another_optimizer_is_refused_before_or_after(make):
    trainer = make()
    attach(trainer)
    with pytest.raises(ValueError, match="already has an optimizer"):
        attach(trainer)
    trainer.create_optimizer()
    trainer.optimizer = torch.optim.SGD(trainer.model.parameters())
    with pytest.raises(RuntimeError, match="not using the attached optimizer"):
        trainer.train()


@pytest.mark.slow  # downloads distilgpt2
def test_the_example_lowers_the_held_out_loss(capsys):
    runpy.run_path(str(ROOT / "examples/hugging_face.py"), run_name="__main__")
    before, *after = map(float, re.findall(r"held-out loss, \S+: (\S+)", capsys.readouterr().out))
    assert len(after) == 2
    assert max(after) < before - 0.1
