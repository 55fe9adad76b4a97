"""Checkpoints written by each format's own library, against that library's own values. Each needs it installed."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config

from support import quantisers as q
from support import vocabularies
from support.engines import assert_follows, edit_json, small_model, start

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def assert_loads_as(monkeypatch, tmp_path):
    compiled = q.watch_compiling(monkeypatch)
    q.keep_inputs(monkeypatch)
    monkeypatch.chdir(tmp_path)  # some leave logs

    def check(model, folder=tmp_path):
        with start(folder, device="cpu") as llm:
            assert_follows(model, llm, lengths=(3, 20), new_tokens=2)
        assert q.packed_values(compiled[-1][0]) > 40_000

    return check


def linears(model):
    return {name: x for name, x in model.named_modules() if isinstance(x, torch.nn.Linear) and name != "lm_head"}


@pytest.mark.parametrize(
    "weights",
    [
        {"type": "float", "num_bits": 8, "strategy": "tensor"},
        {"type": "float", "num_bits": 8, "strategy": "channel"},
        {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [16, 32]},
        {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32},
        {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 16, "symmetric": False},
        {"type": "int", "num_bits": 4, "strategy": "channel", "symmetric": False},
    ],
    ids=lambda x: "-".join(map(str, x.values())),
)
@torch.no_grad()
def test_compressed_tensors(weights, tmp_path, assert_loads_as):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization

    model = small_model("qwen2")
    plain, ignored = copy.deepcopy(model), ["lm_head", r"re:.*1\.self_attn\.k_proj"]
    inputs = {"type": "float", "strategy": "token", "dynamic": True} if weights["type"] == "float" else None
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    quantization.apply_quantization_config(
        model, quantization.QuantizationConfig(config_groups={"a": group}, ignore=ignored)
    )
    for name, layer in linears(model).items():
        if hasattr(layer, "weight_scale"):
            args, (rows, groups) = layer.quantization_scheme.weights, torch.atleast_2d(layer.weight_scale).shape
            blocks = layer.weight.view(rows, -1, groups, layer.in_features // groups)
            scale, zero = quantization.utils.calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
            layer.weight_scale.copy_(scale.view_as(layer.weight_scale))
            layer.weight_zero_point.copy_(zero.view_as(layer.weight_scale))
            values = quantization.fake_quantize(layer.weight, layer.weight_scale, layer.weight_zero_point, args)
            plain.get_submodule(name).weight.copy_(values)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    assert_loads_as(plain)


@pytest.mark.parametrize(
    ("model_type", "recipe"),
    [
        *((name, "FP8_DEFAULT_CFG") for name in ("llama", "gpt2", "qwen3_moe", "llama4_text", "gpt_oss")),
        *((name, "FP8_PER_CHANNEL_PER_TOKEN_CFG") for name in ("llama", "qwen3_moe")),
    ],
)
def test_modelopt(model_type, recipe, tmp_path, assert_loads_as):
    quantization = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint

    def calibrated():
        model = small_model(model_type, seed=1)  # with no value on a tie, which its simulation rounds the other way
        model.config.architectures = [type(model).__name__]
        ids = torch.randint(3, 256, (4, 64))
        return quantization.quantize(model, getattr(quantization, recipe), lambda model: model(ids))

    export_hf_checkpoint(calibrated(), export_dir=tmp_path)
    quantization.disable_quantizer(simulated := calibrated(), "*input_quantizer*")
    assert_loads_as(simulated)
    edit_json(tmp_path / "config.json", quantization_config=None)  # as older versions wrote it
    assert_loads_as(simulated)


@pytest.mark.parametrize(
    "settings",
    [{"sym": True}, {"sym": False, "desc_act": True}, {"sym": False, "format": "gptq_v2"}, {"group_size": -1}],
    ids=str,
)
@torch.no_grad()
def test_gptqmodel(settings, tmp_path, assert_loads_as, monkeypatch):
    monkeypatch.setenv("GPTQMODEL_CPU_WORKERS", "2")
    library = pytest.importorskip("gptqmodel")
    plain = small_model("llama", vocab_size=vocabularies.SIZE).bfloat16()
    for part in (plain, vocabularies.byte_level()):
        part.save_pretrained(tmp_path / "plain")
    settings = {"bits": 4, "group_size": 32, "act_group_aware": False, "device": "cpu"} | settings
    model = library.GPTQModel.load(str(tmp_path / "plain"), library.QuantizeConfig(**settings))
    ids = torch.randint(3, 256, (8, 1, 128))
    model.quantize([{"input_ids": line, "attention_mask": torch.ones_like(line)} for line in ids])
    model.save(str(tmp_path / "packed"))
    loaded = library.GPTQModel.load(str(tmp_path / "packed"), device="cpu", backend="torch", dtype=torch.float16).model
    plain = AutoModelForCausalLM.from_pretrained(tmp_path / "plain", dtype=torch.float32, attn_implementation="eager")
    for name, layer in linears(plain).items():
        packed = loaded.get_submodule(name)
        packed.scales = packed.scales.float()  # or it rounds the values to float16
        layer.weight.copy_(packed.dequantize_weight().T)
    assert_loads_as(plain, tmp_path / "packed")


@torch.no_grad()
def test_autoawq(tmp_path, assert_loads_as):
    gemm = pytest.importorskip("awq.modules.linear.gemm")
    from awq.models._config import AwqConfig
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    model, settings = small_model("llama"), AwqConfig(q_group_size=32)
    plain, rounder = copy.deepcopy(model), object.__new__(AwqQuantizer)
    rounder.group_size, rounder.zero_point, rounder.w_bit = 32, True, 4
    for name, layer in linears(model).items():
        layer.weight.data, scales, zeros = rounder.pseudo_quantize_tensor(layer.weight.data)
        packed = gemm.WQLinear_GEMM.from_linear(layer, 4, 32, False, scales.T.contiguous(), zeros.T.contiguous())
        model.set_submodule(name, packed)
        values = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 32)
        plain.get_submodule(name).weight.copy_(values.T)
    model.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=settings.to_transformers_dict())
    assert_loads_as(plain)


def dequantised_by_transformers(folder, config):
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=config, **eager
    ).float()


def test_block_fp8_as_transformers_reads_it(tmp_path, assert_loads_as):
    q.save_quantised(small_model("qwen3_moe"), tmp_path, q.block_fp8(16, 32))
    assert_loads_as(dequantised_by_transformers(tmp_path, FineGrainedFP8Config(dequantize=True)))


@torch.no_grad()
def test_mxfp4_as_transformers_reads_it(tmp_path, assert_loads_as):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    q.save_quantised(model := small_model("gpt_oss"), tmp_path, q.mxfp4(), r".*experts\.(gate_up|down)_proj")
    tensors = load_file(tmp_path / "model.safetensors")
    for name, parameter in model.named_parameters():
        if f"{name}_blocks" in tensors:
            parameter.copy_(convert_moe_packed_tensors(tensors[f"{name}_blocks"], tensors[f"{name}_scales"]))
    assert_loads_as(model)
