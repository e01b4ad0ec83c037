"""MuonAdamW: which rule each parameter of a real model gets, and what the two then do."""

import copy
import io
import pickle

import pytest
import timm
import torch
import transformers
from omegaconf import OmegaConf
from torch import nn
from torch.testing import assert_close

import fused_optim
from fused_optim.huggingface import attach
from helpers import assert_identical, make_params, params_of, set_grads, train
from orthogonal import ReferenceMuon

SMALL = dict(vocab_size=40, hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
LLAMA = SMALL | dict(intermediate_size=24, num_key_value_heads=1)


def made(auto, kind, **config):
    return getattr(transformers, auto).from_config(
        transformers.AutoConfig.for_model(kind, **config)
    )


def split(model, **options):
    """The names of AdamW's weights that are not vectors, and Muon's `matrices` for its own."""
    names = {param: name for name, param in model.named_parameters()}
    optimizer = fused_optim.MuonAdamW(model, **options)
    assert sorted(map(names.get, params_of(optimizer))) == sorted(names.values())
    pairs = [(group, param) for group in optimizer.param_groups for param in group["params"]]
    return (
        {names[p] for group, p in pairs if not group["use_muon"] and p.dim() > 1},
        {names[p]: group.get("matrices") for group, p in pairs if group["use_muon"]},
    )


def test_language_models():
    adamw, muon = split(made("AutoModelForCausalLM", "llama", **LLAMA))
    assert (adamw, len(muon)) == ({"model.embed_tokens.weight", "lm_head.weight"}, 7)
    adamw, muon = split(made("AutoModelForCausalLM", "gpt2", **SMALL))  # its head is tied
    assert (adamw, len(muon)) == ({"transformer.wte.weight", "transformer.wpe.weight"}, 4)
    adamw, muon = split(made("AutoModelForCausalLM", "mixtral", **LLAMA, num_local_experts=4))
    assert adamw == {"model.embed_tokens.weight", "lm_head.weight"}
    assert {kind for name, kind in muon.items() if "experts" in name} == {"stacked"}


def test_classifiers():
    model = made("AutoModelForImageClassification", "vit", **LLAMA, image_size=8, patch_size=4)
    adamw, muon = split(model)
    assert {name.split(".")[-1] for name in adamw} == {"cls_token", "position_embeddings", "weight"}
    assert "classifier.weight" in adamw
    assert [kind for name, kind in muon.items() if "patch" in name] == ["flattened"]
    plain = nn.Sequential(
        nn.Conv1d(3, 4, 3), nn.LayerNorm([4, 6]), nn.Linear(6, 5), nn.Linear(5, 2)
    )
    assert split(plain) == (
        {"1.weight", "1.bias", "3.weight"},
        {"0.weight": "flattened", "2.weight": None},
    )
    assert split(plain, adamw=["0.*"])[1] == {"2.weight": None}
    assert split(nn.Linear(3, 3)) == ({"weight"}, {})


def test_heads_and_filters_in_disguise():
    distilled = timm.create_model("deit_tiny_distilled_patch16_224", depth=1)
    assert {"head.weight", "head_dist.weight"} <= split(distilled)[0]
    backbone = timm.create_model("deit_tiny_patch16_224", depth=1, num_classes=0)
    assert "1.weight" in split(nn.Sequential(backbone, nn.Linear(192, 10)))[0]
    assert (
        "cls.seq_relationship.weight" in split(made("AutoModelForPreTraining", "bert", **LLAMA))[0]
    )
    normed = nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 4, 3))
    assert list(split(nn.Sequential(normed, nn.Linear(4, 2)))[1].values()) == ["flattened"]


def test_options_from_a_configuration_are_saved_as_plain_values():
    config = OmegaConf.create({"row_splits": {"1.weight": [16, 8]}, "ns_steps": 1})
    config.ns_coefficients = [[1.5, -0.5, 0]]
    train(optimizer := fused_optim.MuonAdamW(network(), **config))
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    group = torch.load(io.BytesIO(file.getvalue()))["param_groups"][0]
    assert (group["row_splits"], group["ns_coefficients"]) == ((16, 8), ((1.5, -0.5, 0),))
    with pytest.raises(ValueError, match="torch's Muon cannot continue with this row_splits"):
        optimizer.torch_state_dict()


def network():
    return nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 24), nn.Linear(24, 9)).double()


@pytest.mark.parametrize("adamw_lr", [None, 0.003])
def test_against_the_two_rules_after_one_clipping(adamw_lr, device):
    model = network().to(device)
    twin = copy.deepcopy(model).cpu()
    ours = fused_optim.MuonAdamW(
        model, 0.02, adamw_lr=adamw_lr, max_grad_norm=1.0, row_splits={"1.weight": 3}
    )
    others = [
        {"params": [twin[0].weight, twin[2].weight]},
        {"params": [twin[1].bias, twin[2].bias], "weight_decay": 0},
    ]
    oracles = [
        ReferenceMuon([twin[1].weight], 0.02, adjust_lr_fn="match_rms_adamw", row_splits=3),
        torch.optim.AdamW(others, adamw_lr or 0.02, (0.9, 0.95), weight_decay=0.1),
    ]
    for _ in range(3):
        set_grads([*model.parameters()], [*twin.parameters()])
        ours.step()
        nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
        for oracle in oracles:
            oracle.step()
    assert_close(model.cpu().state_dict(), twin.state_dict(), rtol=0, atol=1e-10)


def test_repr_copies_and_checkpoints():
    model = network()
    train(optimizer := fused_optim.MuonAdamW(model, state_dtype="bfloat16", ema_decay=0.9))
    assert repr(optimizer).splitlines() == [
        "MuonAdamW (",
        "  Muon: 1 tensors, 192 elements, lr=0.001, weight_decay=0.1",
        "  AdamW: 2 tensors, 288 elements, lr=0.001, weight_decay=0.1",
        "    0.weight",
        "    2.weight",
        "  AdamW: 2 tensors, 33 elements, lr=0.001, weight_decay=0.0",
        ")",
    ]
    loaded = fused_optim.MuonAdamW(copy.deepcopy(model))
    loaded.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    others = [loaded, pickle.loads(pickle.dumps(optimizer))]
    train(optimizer, *others)
    for other in others:
        assert_identical(params_of(other), params_of(optimizer))
        assert repr(other) == repr(optimizer)


def test_groups_keep_their_order_and_more_can_be_added():
    vector, filters, late = make_params(shapes=[(5,), (4, 3, 2, 2), (6, 6)])
    groups = [{"params": [vector], "use_muon": False}, {"params": filters, "use_muon": True}]
    optimizer = fused_optim.MuonAdamW(groups)
    optimizer.add_param_group({"params": [late], "use_muon": True, "lr": 0.5})
    train(optimizer)
    assert [id(param) for param in params_of(optimizer)] == [id(vector), id(filters), id(late)]
    assert ["momentum_buffer" in optimizer.state[p] for p in params_of(optimizer)] == [0, 1, 1]


def test_refusals():
    model = network()
    for bare in (model.parameters(), model.named_parameters(), [{"params": [model[1].weight]}]):
        with pytest.raises(TypeError, match="cannot tell an embedding table from a hidden matrix"):
            fused_optim.MuonAdamW(bare)
    with pytest.raises(TypeError, match="cannot tell an embedding table"):
        fused_optim.MuonAdamW(model).add_param_group({"params": make_params(shapes=[(3, 3)])})
    with pytest.raises(ValueError, match=r"'\*qkv' matches the name of no parameter"):
        fused_optim.MuonAdamW(model, row_splits={"*qkv": 3})
    gpt2 = made("AutoModelForCausalLM", "gpt2", **SMALL)
    with pytest.raises(ValueError, match="whose outputs are columns"):
        fused_optim.MuonAdamW(gpt2, row_splits={"*.c_attn.weight": 3})
    with pytest.raises(ValueError, match="only supports 2D"):
        fused_optim.MuonAdamW([{"params": make_params(shapes=[(3, 3, 3)]), "use_muon": True}])


def test_in_a_trainer(tmp_path):
    model = made("AutoModelForCausalLM", "llama", **LLAMA)
    text = torch.arange(8)
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=12,
        learning_rate=0.02,
        weight_decay=0.01,
        use_cpu=True,
        save_strategy="no",
    )
    trainer = transformers.Trainer(
        model, arguments, train_dataset=[dict(input_ids=text, labels=text)]
    )
    attachment = attach(trainer, fused_optim.MuonAdamW)
    before = model(text[None], labels=text[None]).loss
    trainer.train()
    assert model(text[None], labels=text[None]).loss < 0.8 * before
    kinds = [(g["use_muon"], g["weight_decay"]) for g in attachment.optimizer.param_groups]
    assert kinds == [(True, 0.01), (False, 0.01), (False, 0.0)]
