"""Writers of quantised checkpoints. Each leaves the model with the values that its checkpoint stands for.

tests/weights/test_libraries.py compares the same readers with the formats' own libraries.
"""

import re
import zlib

import torch
from safetensors.torch import load_file, save_file

from autodeploy import llm
from autodeploy.custom_ops import cpu
from autodeploy.weights.recipes import Packed
from support.engines import edit_json

FP8 = torch.float8_e4m3fn
LAYERS = r".*\.\d+\..*(proj\w*|w[123]|c_attn|c_fc)\.weight"
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])


def words(codes, order=range(8)):
    """Eight neighbours along the last axis in each int32."""
    codes = torch.nn.functional.pad(codes.long(), (0, -codes.shape[-1] % 8)).unflatten(-1, (-1, 8))
    return sum(codes[..., index] << 4 * place for place, index in enumerate(order)).int().contiguous()


def int4(weight, size, symmetric, seed=None):
    """Codes, scales, zero points, each column's group, and values. With a `seed`, groups are scattered."""
    width = weight.shape[1]
    groups = torch.arange(width) // (size if size > 0 else width)
    if seed is not None:
        groups = groups[torch.randperm(width, generator=torch.Generator().manual_seed(seed))]
    scales = torch.stack([weight[:, groups == n].abs().amax(1) / 7 for n in groups.unique()], 1).half()
    zeros = torch.full(scales.shape, 8) if symmetric else torch.randint(6, 11, scales.shape)
    if not symmetric:
        zeros[::5, 0], zeros[1::7, -1] = 0, 15
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 15)
    return codes, scales, zeros, groups, (codes - zeros[:, groups]) * scales[:, groups].float()


def gptq(group=32, sym=False, version="gptq", seed_of=None):
    """`seed_of(key)` turns act-order on."""

    def write(key, weight):
        codes, scales, zeros, groups, values = int4(weight, group, sym, seed_of and seed_of(key))
        zeros = words(zeros.T) - (0x11111111 if version == "gptq" else 0)
        return {"qweight": words(codes).T, "scales": scales.T, "qzeros": zeros, "g_idx": groups.int()}, values

    settings = {"bits": 4, "group_size": group, "sym": sym, "desc_act": bool(seed_of), "checkpoint_format": version}
    return write, {"quant_method": "gptq", **settings}


def awq(group=32):
    def write(key, weight):
        codes, scales, zeros, _, values = int4(weight, group, False)
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        return {"qweight": words(codes.T, order), "scales": scales.T, "qzeros": words(zeros.T, order)}, values

    return write, {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm", "zero_point": True}


def compressed_int4(group=32, symmetric=True, seed_of=None):
    def write(key, weight):
        codes, scales, zeros, groups, values = int4(weight, group, symmetric, seed_of and seed_of(key))
        tensors = {"weight_packed": words(codes), "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}
        tensors |= {} if symmetric else {"weight_zero_point": words(zeros.T).T}
        return tensors | ({"weight_g_idx": groups.int()} if seed_of else {}), values

    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": group, "symmetric": symmetric}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights | {"actorder": seed_of and "group"}}}
    return write, {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


def fp8_blocks(weight, rows, columns):
    lines = weight.abs().split(rows)
    scales = torch.tensor([[block.max() / 448 for block in line.split(columns, 1)] for line in lines])
    spread = scales[torch.arange(len(weight)) // rows][:, torch.arange(weight.shape[1]) // columns]
    codes = (weight / spread).clamp(-448, 448).to(FP8)
    return codes, scales, codes.float() * spread


def block_fp8(rows=24, columns=48):
    def write(key, weight):
        codes, scales, values = fp8_blocks(weight, rows, columns)
        return {"weight": codes, "weight_scale_inv": scales}, values

    return write, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [rows, columns]}


def modelopt():
    def write(key, weight):
        codes, scales, values = fp8_blocks(weight, *weight.shape)
        return {"weight": codes, "weight_scale": scales[0, 0], "input_scale": torch.tensor(0.1)}, values

    return write, {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"]}


def mxfp4():
    def write(key, weight):
        experts, inputs, outputs = weight.shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
        scales = torch.randint(121, 124, codes.shape[:-1], dtype=torch.uint8)
        values = (FP4_VALUES[codes.long()] * 2.0 ** (scales[..., None] - 127.0)).flatten(2).mT
        leaf = key.rpartition(".")[2]
        return {f"{leaf}_blocks": codes[..., ::2] + 16 * codes[..., 1::2], f"{leaf}_scales": scales}, values

    return write, {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}


def save_quantised(model, folder, writer, layers=LAYERS):
    """Quantise the tensors whose keys match `layers`. Returns a plain model with the same values."""
    (write, settings), file = writer, folder / "model.safetensors"
    model.save_pretrained(folder)
    torch.manual_seed(0)
    plain, packed = {key: tensor.clone() for key, tensor in load_file(file).items()}, {}
    turned = model.config.model_type == "gpt2"
    for key, weight in plain.items():
        if re.fullmatch(layers, key):
            tensors, values = write(key, weight.T if turned else weight)
            packed |= {f"{key.rpartition('.')[0]}.{name}": tensor.contiguous() for name, tensor in tensors.items()}
            weight.copy_(values.T if turned else values)
        else:
            packed[key] = weight
    save_file(packed, file)
    edit_json(folder / "config.json", quantization_config=settings)
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return type(model).from_pretrained(None, config=model.config, state_dict=plain, **eager)


def edit_tensors(folder, change):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def compressed_fp8(rows=16, columns=32):
    """Weights alone, so that an engine rounds nothing."""
    write, _ = block_fp8(rows, columns)

    def renamed(key, weight):
        tensors, values = write(key, weight)
        return {"weight": tensors["weight"], "weight_scale": tensors["weight_scale_inv"]}, values

    weights = {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [rows, columns]}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return renamed, {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}


def keep_inputs(monkeypatch):
    """Stop a CPU's FP8 products from rounding their inputs, so that only the weights differ from a plain model's."""
    monkeypatch.setattr(cpu, "to_fp8", lambda x: (x, 1))


def watch_compiling(monkeypatch):
    """A list that gets the ranks' models of each engine that starts."""
    found, original = [], llm.compile_models
    monkeypatch.setattr(llm, "compile_models", lambda *given: found.append(original(*given)) or found[-1])
    return found


def packed_values(model):
    """How many values a compiled model keeps packed."""
    return sum(torch.Size(x.shape).numel() for x in set(model.recipes.values()) if isinstance(x, Packed))


def count_values(folder, layers=LAYERS):
    """Of a plain checkpoint's tensors whose keys match `layers`."""
    return sum(x.numel() for key, x in load_file(folder / "model.safetensors").items() if re.fullmatch(layers, key))


def by_input(key):
    """As in GPTQ, layers that read the same input have the same order."""
    return zlib.crc32(key.replace("k_proj", "q_proj").replace("v_proj", "q_proj").replace("up_", "gate_").encode())
