"""What a user may do to a Qwen 3 model. Each changes its logits, and takes a `monkeypatch` for global changes."""

import copy
import functools
import sys
import types

import pytest
import torch
from torch.nn.modules import module as global_hooks

from tiny_models import transformers

CHANGES = {}


def change(function):
    CHANGES[function.__name__] = function
    return function


def _halve(x):
    if isinstance(x, tuple):
        return tuple(map(_halve, x))
    if isinstance(x, transformers.utils.ModelOutput):
        first = next(iter(x))
        x[first] = x[first] / 2
        return x
    return x / 2 + 0.1 if isinstance(x, torch.Tensor) and x.is_floating_point() else x


def _halving(function):
    return functools.wraps(function)(lambda *args, **keywords: _halve(function(*args, **keywords)))


def _hook(module, _):
    module.register_forward_hook(lambda _, __, out: _halve(out))


def _pre_hook(module, _):
    module.register_forward_pre_hook(lambda _, args: _halve(args))


def _hook_with_kwargs(module, _):
    module.register_forward_hook(lambda _, __, ___, out: _halve(out), with_kwargs=True)


def _global_hook(module, monkeypatch):
    kind = type(module)
    handle = global_hooks.register_module_forward_hook(lambda x, _, out: _halve(out) if type(x) is kind else None)
    monkeypatch.setitem(global_hooks._global_forward_hooks, "changes", global_hooks._global_forward_hooks[handle.id])
    handle.remove()


def _new_forward(module, _):
    module.forward = _halving(module.forward)


def _new_class_forward(module, monkeypatch):
    monkeypatch.setattr(type(module), "forward", _halving(type(module).forward))


def _subclass(module, _):
    kind = type(module)
    module.__class__ = type(kind.__name__, (kind,), {"forward": _halving(kind.forward), "__module__": __name__})


def _weight_in_place(module, _):
    module.weight.mul_(
        torch.linspace(-3, 40, len(module.weight)).to(module.weight).view(-1, *[1] * (module.weight.ndim - 1)) / 8
    )


def _weight_through_data(module, _):
    module.weight.data.mul_(1.5)


def _new_data(module, _):
    module.weight.data = module.weight.data.flip(0) * 1.5


def _new_weight(module, _):
    module.weight = torch.nn.Parameter(module.weight.flip(0) * 1.5, requires_grad=False)


def _parametrized(module, _):
    torch.nn.utils.parametrize.register_parametrization(module, "weight", torch.nn.Softplus())


def _each(ways, paths):
    for way in ways:
        for path in paths:
            name = f"{way.__name__[1:]}-{path.rpartition('.')[2]}"
            CHANGES[name] = lambda model, monkeypatch, way=way, path=path: way(model.get_submodule(path), monkeypatch)


_LAYER = "model.layers.1"
_ATTENTION = f"{_LAYER}.self_attn"
_WEIGHTED = [f"{_ATTENTION}.{name}" for name in ("q_norm", "k_norm", "v_proj")] + [f"{_LAYER}.input_layernorm"]
_each(
    [_hook, _hook_with_kwargs, _global_hook, _new_forward, _new_class_forward, _subclass],
    [*_WEIGHTED[:3], "model", "model.rotary_emb", _LAYER, _ATTENTION, f"{_LAYER}.mlp"],
)
_each([_pre_hook], [*_WEIGHTED, _LAYER])
_each([_weight_in_place, _weight_through_data, _new_data, _new_weight, _parametrized], _WEIGHTED)


def _setting(path, **values):
    """Sets attributes, each to a value or to what a function makes of the old one."""

    def apply(model, _):
        owner = functools.reduce(getattr, path.split("."), model)
        for name, value in values.items():
            setattr(owner, name, value(getattr(owner, name)) if isinstance(value, types.FunctionType) else value)

    return apply


CHANGES |= {
    "no_q_norm": _setting(_ATTENTION, q_norm=lambda _: torch.nn.Identity()),
    "wrapped_v_proj": _setting(_ATTENTION, v_proj=lambda old: torch.nn.Sequential(old, torch.nn.Tanh())),
    "one_epsilon": _setting(f"{_ATTENTION}.k_norm", variance_epsilon=2.0),
    "mlp_activation": _setting(f"{_LAYER}.mlp", act_fn=lambda _: torch.nn.ReLU()),
    "scaling": _setting(_ATTENTION, scaling=0.7),
    "new_frequencies": _setting("model.rotary_emb", inv_freq=lambda old: old / 2),
    "rope_scaling": _setting("model.rotary_emb", attention_scaling=1.5),
    "fewer_layers": _setting("config", num_hidden_layers=1),
    "window": _setting("config", sliding_window=2),
    "not_causal": _setting("config", is_causal=False),
    "reversed_layers": _setting("model", layers=lambda old: old[::-1]),
    "new_head": lambda model, _: setattr(model, "lm_head", torch.nn.Sequential(model.lm_head, torch.nn.Tanh())),
}


@change
def frequencies_through_data(model, _):
    model.model.rotary_emb.inv_freq.data[0] /= 2


@change
def layer_types(model, _):
    model.config.layer_types[0] = "sliding_attention"


@change
def a_layer_twice(model, _):
    model.model.layers[0] = model.model.layers[1]


@change
def a_copied_layer(model, _):
    model.model.layers[0] = copy.deepcopy(model.model.layers[1])
    model.model.layers[0].self_attn.layer_idx = 0


@change
def new_attention(model, _):
    torch.manual_seed(3)
    layer = model.model.layers[1]
    layer.self_attn = type(layer.self_attn)(model.config, 1).eval().requires_grad_(False).to(model.device)


@change
def no_mask_by_a_hook(model, _):
    def hook(_, args, keywords):
        return args, keywords | {"attention_mask": None}

    model.model.layers[1].self_attn.register_forward_pre_hook(hook, with_kwargs=True)


@change
def two_angles_for_a_pair(model, _):
    model.model.rotary_emb.register_forward_hook(lambda _, __, out: (out[0].cumsum(-1), out[1]))


@change
def patched_rope_function(model, monkeypatch):
    modeling = sys.modules[type(model).__module__]
    monkeypatch.setattr(modeling, "apply_rotary_pos_emb", lambda q, k, *_: (q, k))


@change
def own_backend(model, monkeypatch):
    eager = sys.modules[type(model).__module__].eager_attention_forward
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "halving", _halving(eager))
    model.set_attn_implementation("halving")


@change
def lora(model, _):
    peft = pytest.importorskip("peft")
    torch.manual_seed(3)
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False), model)
    model.eval().requires_grad_(False)


@change
def accelerate_hook(model, _):
    hooks = pytest.importorskip("accelerate.hooks")
    hook = hooks.ModelHook()
    hook.post_forward = lambda _, out: _halve(out)
    hooks.add_hook_to_module(model.model.layers[1].self_attn, hook)
