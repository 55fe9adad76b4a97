"""Exports small modules, and checks what passes do to them."""

import copy

import torch
from torch import nn

import autodeploy
from autodeploy.transforms import Report, arguments, run_passes
from autodeploy.transforms.graph import calls, op_name

DYNAMIC = torch.export.Dim.DYNAMIC


class Function(nn.Module):
    """`function(self, *inputs)` as a module. A tuple becomes a random parameter of that shape; a tensor, a buffer."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for seed, (name, member) in enumerate(members.items()):
            if isinstance(member, torch.Tensor):
                self.register_buffer(name, member)
            elif isinstance(member, tuple):
                setattr(self, name, nn.Parameter(0.3 * randn(*member, seed=100 + seed)))
            else:
                setattr(self, name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def export(module, *inputs, dynamic=None):
    """`dynamic` lists the axes that vary: the same for all inputs, or a list with a tuple for each."""
    if not isinstance(module, nn.Module):
        module = Function(lambda _, *inputs, function=module: function(*inputs))
    shapes = torch.export.ShapesCollection()
    for x, axes in zip(inputs, dynamic if isinstance(dynamic, list) else [dynamic] * len(inputs), strict=True):
        shapes[x] = dict.fromkeys(axes or (), DYNAMIC)
    return torch.export.export(module.eval(), inputs, dynamic_shapes=shapes if dynamic else None).module()


@torch.no_grad()
def apply(passes, gm, *input_sets, **tolerances) -> Report:
    """Run a pass, or a list of them, and assert equal outputs for each tuple of inputs. Returns the last report."""
    expected = [gm(*copy.deepcopy(inputs)) for inputs in input_sets]
    reports = run_passes(gm, passes if isinstance(passes, list) else [passes])
    gm.graph.lint()
    for inputs, want in zip(input_sets, expected, strict=True):
        torch.testing.assert_close(gm(*copy.deepcopy(inputs)), want, **tolerances)
    return reports[-1]


def outcome(report):
    """The number of matches, and the reason for each miss."""
    return len(report.matches), [miss.reason for miss in report.misses]


def op_names(gm):
    """The ops that yield tensors, in order."""
    nodes = [node for node in gm.graph.nodes if node.op == "call_function"]
    return [op_name(node) for node in nodes if not isinstance(node.meta.get("val"), torch.SymInt)]


def only_call(gm, target):
    """The arguments of the graph's one call of `target`."""
    (node,) = calls(gm, target)
    return arguments(node)


def token_inputs(length=24):
    return torch.randint(3, 256, (1, length), generator=torch.Generator().manual_seed(0)), torch.arange(length)[None]


def two_layers(model_type, **options):
    """A tiny transformers model, cut to two layers."""
    from transformers import AutoModelForCausalLM

    from support.tiny_models import randomize, tiny_config

    config = tiny_config(model_type)
    config.num_hidden_layers = 2
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:2]
    return randomize(AutoModelForCausalLM.from_config(config, attn_implementation="eager", **options).eval())


def export_two_layers(model_type):
    return autodeploy.export(two_layers(model_type))
