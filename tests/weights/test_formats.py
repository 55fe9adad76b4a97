"""Quantised checkpoints compute what their values do, and stay packed."""

import json
import zlib

import pytest
import torch

from autodeploy.errors import ModelLoadError, UnsupportedModelError
from autodeploy.explain import explain
from autodeploy.frontend.info import ModelSource, open_weights
from autodeploy.frontend.key_mapping import checkpoint_recipes, random_recipes
from autodeploy.frontend.skeleton import build_skeleton
from autodeploy.weights import rows
from autodeploy.weights.loading import load_weights
from support import quantisers as q
from support.engines import assert_follows, edit_json, exactly, small_model, start
from support.marks import THOROUGH
from support.tiny_models import tiny_config

slow = pytest.mark.slow
EXPERTS = r".*experts\.(gate_up|down)_proj"
KEY = "model.layers.0.mlp.down_proj"
CPU = {"device": "cpu"}


def by_layer(key):
    return zlib.crc32(key.encode())


WRITERS = {
    "gptq": q.gptq(),
    "gptq v2, a short last group": q.gptq(48, version="gptq_v2"),
    "gptq symmetric, by row": q.gptq(-1, sym=True),
    "gptq act-order": q.gptq(seed_of=q.by_input),
    "awq": q.awq(),
    "compressed int4": q.compressed_int4(),
    "compressed int4 with zeros and act-order": q.compressed_int4(symmetric=False, seed_of=q.by_input),
    "compressed fp8": q.compressed_fp8(),
    "block fp8": q.block_fp8(),
    "modelopt": q.modelopt(),
}


@pytest.fixture(scope="module")
def llama():
    return small_model("llama")


def read_all(folder):
    """Each parameter, dequantised. It needs no export."""
    source = ModelSource(folder, torch.float32)
    model = build_skeleton(source, checkpoint := open_weights(source))
    return load_weights(checkpoint_recipes(model, checkpoint, model.state_dict()), checkpoint, {}, torch.device("cpu"))


@pytest.mark.parametrize("name", WRITERS)
def test_values(name, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "_CHUNK_VALUES", 700)  # pieces that start inside words and blocks
    expected = q.save_quantised(llama, tmp_path, WRITERS[name]).state_dict()
    torch.testing.assert_close(read_all(tmp_path), dict(expected), rtol=0, atol=0)


def case(model_type, writer, layers=q.LAYERS, unpacked="", *, name, marks=slow):
    return pytest.param(model_type, writer, layers, unpacked, id=f"{model_type}, {name}", marks=marks)


@pytest.mark.parametrize(
    ("model_type", "writer", "layers", "unpacked"),
    [
        *(
            case("llama", x, name=name, marks=() if name == "gptq act-order" else THOROUGH)
            for name, x in WRITERS.items()
        ),
        case("gpt_oss", q.mxfp4(), EXPERTS, name="mxfp4", marks=()),
        case("qwen2", q.awq(), r".*(q|v|up|down)_proj\.weight", name="siblings that are left out", marks=()),
        case("qwen2", q.gptq(seed_of=by_layer), name="siblings in different orders"),
        case("gpt2", q.gptq(), name="transposed"),
        case("phi3", q.awq(), name="fused"),
        case("mixtral", q.gptq(), name="renamed experts"),
        case("qwen3_moe", q.gptq(16, seed_of=q.by_input), name="an order for each expert"),
        case("qwen3_moe", q.compressed_int4(symmetric=False), name="int4"),
        case("qwen3_moe", q.modelopt(), name="a scale for each expert"),
        case("deepseek_v3", q.block_fp8(16, 16), unpacked=r".*kv_b_proj\.weight", name="latents"),
        case("qwen3_next", q.block_fp8(16, 16), r".*(proj|proj_qkvz)\.weight", name="hybrid"),
    ],
)
def test_an_engine(model_type, writer, layers, unpacked, tmp_path, monkeypatch):
    model, compiled = small_model(model_type), q.watch_compiling(monkeypatch)
    model.save_pretrained(tmp_path)
    count = q.count_values(tmp_path, layers) - q.count_values(tmp_path, unpacked)
    plain = q.save_quantised(model, tmp_path, writer, layers)
    q.keep_inputs(monkeypatch)
    monkeypatch.setenv("AUTODEPLOY_CACHE", str(tmp_path / "cache"))
    for phase in ("Export the graph", "Read the compiled model"):
        with start(tmp_path, **CPU) as llm:
            assert_follows(plain, llm, lengths=(3, 20), new_tokens=2)
            assert phase in llm.startup_seconds and q.packed_values(compiled[-1][0]) == count


@slow
@pytest.mark.parametrize(
    ("model_type", "writer", "layers"),
    [
        ("llama", q.gptq(seed_of=q.by_input), q.LAYERS),
        ("qwen3_moe", q.block_fp8(), q.LAYERS),
        ("gpt_oss", q.mxfp4(), EXPERTS),
    ],
)
def test_the_config_alone_gives_the_same_sizes(model_type, writer, layers, tmp_path, monkeypatch):
    q.save_quantised(small_model(model_type), tmp_path, writer, layers)
    compiled = q.watch_compiling(monkeypatch)
    for random in (False, True):
        with start(tmp_path, skip_loading_weights=random, **CPU) as llm:
            assert (
                -9 < next(iter(llm.generate([5], exactly(1, logprobs=0)).outputs[0].logprobs[0].values())).logprob < 0
            )
    planned = explain(tmp_path, dtype="float32", verbose=False, **CPU).memory.weight_bytes
    assert planned == compiled[0][0].weight_bytes == compiled[1][0].weight_bytes


@pytest.mark.parametrize(
    ("writer", "file", "content"),
    [
        (q.modelopt(), "hf_quant_config.json", {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}),
        (q.gptq(), "quantize_config.json", {"bits": 4, "group_size": 32, "sym": False}),
        (q.awq(), "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_settings_in_a_file_of_their_own(writer, file, content, llama, tmp_path):
    expected = q.save_quantised(llama, tmp_path, writer).state_dict()
    llama.config.save_pretrained(tmp_path)
    with pytest.raises(UnsupportedModelError, match="has no quantization_config to explain it"):
        read_all(tmp_path)
    (tmp_path / file).write_text(json.dumps(content))
    torch.testing.assert_close(read_all(tmp_path), dict(expected), rtol=0, atol=0)


def compressed(weights, inputs=None, **rest):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "format": "pack-quantized", **rest}


INT4, INT8 = {"type": "int", "num_bits": 4}, {"type": "int", "num_bits": 8}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"load_in_8bit": True}, "bitsandbytes"),
        ({"bits": 4, "group_size": 64}, "an unnamed method"),
        ({"quant_method": "gptq", "bits": 8}, "gptq, bits=8"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*mlp": {"bits": 3}}}, "gptq, bits=3"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 4}, "in groups of 4"),
        ({"quant_method": "awq", "bits": 4, "version": "gemv"}, "awq, version='gemv'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt='e5m2'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "modelopt, quant_algo='NVFP4'"),
        (compressed(INT8, INT8), "int8 weights and int8 activations"),
        (compressed({"type": "float", "num_bits": 4}), "float4 weights"),
        (compressed(INT4, format="marlin-24"), "format='marlin-24'"),
        (compressed(INT4, transform_config={"config_groups": {"u": {}}}), "with transform_config"),
        (compressed(INT4, sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
    ],
)
def test_other_formats_are_refused_by_name(settings, words, own_llama_folder):
    edit_json(own_llama_folder / "config.json", quantization_config=settings)
    with pytest.raises(UnsupportedModelError, match=rf"quantised \(.*{words}.*\), which is not supported"):
        start(own_llama_folder)
    assert words in explain(own_llama_folder, verbose=False).refusal


def changing(key, change):
    return lambda tensors: tensors.update({f"{KEY}.{key}": change(tensors.get(f"{KEY}.{key}"))})


@pytest.mark.parametrize(
    ("writer", "edit", "settings", "words"),
    [
        (q.gptq(), None, {"group_size": 16}, "does not account for the tensor .*scales"),
        (q.gptq(), None, {"sym": True}, "zero points other than 8"),
        (q.gptq(sym=True), None, {"checkpoint_format": "gptq_v2"}, "zero points other than 8"),
        (q.gptq(), None, {"quant_method": "awq", "checkpoint_format": None}, "unknown variant of awq"),
        (q.gptq(), None, {"dynamic": {"(": {}}}, r"quantization_config \(gptq\) is invalid"),
        (q.gptq(), changing("g_idx", torch.zeros_like), {}, f"{KEY}.g_idx does not deal the inputs"),
        (q.awq(), lambda tensors: tensors.pop(f"{KEY}.qzeros"), {}, f"no tensor {KEY}.qzeros"),
        (q.awq(), changing("lora_A", lambda _: torch.ones(2)), {}, f"{KEY}.lora_A is no part of awq"),
        (q.awq(), lambda x: x.update({"model.layers.0.mlp.act_fn.scales": torch.ones(96)}), {}, "act_fn.scales is no"),
        (q.modelopt(), changing("pre_quant_scale", lambda _: torch.ones(96)), {}, "pre_quant_scale is no part"),
        (q.modelopt(), lambda tensors: tensors.pop(f"{KEY}.weight_scale"), {}, f"no tensor {KEY}.weight_scale"),
        (q.modelopt(), changing("weight", lambda x: x.to(torch.float8_e5m2)), {}, "weight_scale is no part"),
        (q.modelopt(), changing("weight", torch.Tensor.float), {}, "weight_scale is no part"),
        (q.gptq(), changing("lora_A.weight", lambda _: torch.ones(2, 96)), {}, "lora_A.weight is no part of gptq"),
        (q.gptq(), changing("bias", lambda _: torch.ones(64)), {}, f"{KEY}.bias is not zero"),
        (q.compressed_fp8(), changing("weight_zero_point", lambda _: torch.ones(4, 3).to(q.FP8)), {}, "point is no"),
        (q.block_fp8(), None, {"weight_block_size": [16, 16]}, "does not account for .*weight_scale_inv"),
        (q.block_fp8(), changing("weight_scale_inv", torch.Tensor.byte), {}, "which is torch.uint8"),
    ],
)
def test_tensors_that_the_config_does_not_explain(writer, edit, settings, words, llama, tmp_path):
    q.save_quantised(llama, tmp_path, (writer[0], writer[1] | settings))
    q.edit_tensors(tmp_path, edit or (lambda tensors: None))
    with pytest.raises((UnsupportedModelError, ModelLoadError), match=words):
        read_all(tmp_path)


@pytest.mark.parametrize(
    ("writer", "key", "tensor"),
    [
        (q.gptq(), "0.mlp.down_proj.bias", torch.zeros(64)),
        *((q.modelopt(), f"0.self_attn.{x[0]}_proj.{x}", torch.ones(())) for x in ("q_scale", "k_scale", "v_bias")),
        (q.modelopt(), "0.mlp.up_proj.act_scale", torch.ones(())),
    ],
)
def test_tensors_that_change_nothing(writer, key, tensor, llama, tmp_path):
    expected = q.save_quantised(llama, tmp_path, writer).state_dict()

    def edit(tensors):
        tensors[f"model.layers.{key}"] = tensor
        # A layer beyond the last, as for predicting further tokens.
        tensors |= {name.replace(".1.", ".2."): x.clone() for name, x in tensors.items() if ".1." in name}
        tensors["model.layers.2.mlp.down_proj.bias"] = torch.ones(64)

    q.edit_tensors(tmp_path, edit)
    torch.testing.assert_close(read_all(tmp_path), dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("model_type", "lists", "quantised", "plain"),
    [
        ("mixtral", {"modules_in_block_to_quantize": [["experts.0.w2"]]}, "mlp.experts.down_proj", "self_attn.o_proj"),
        ("qwen3_5", {"modules_to_not_convert": ["model.language_model.layers.0.mlp"]}, "linear_attn.out_proj", "mlp"),
    ],
)
def test_a_config_that_names_layers_by_their_keys(model_type, lists, quantised, plain, tmp_path):
    tiny_config(model_type).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=q.gptq()[1] | lists)
    recipes = random_recipes(build_skeleton(ModelSource(tmp_path), {}))
    names = " ".join(name for name, recipe in recipes.items() if any(rows.quantised_in(recipe)))
    assert f"layers.0.{quantised}" in names and f"layers.0.{plain}" not in names


@slow
@pytest.mark.parametrize(("layers", "named"), [(q.LAYERS, "awq"), (r".*mlp\..*_proj\.weight", "awq+fp8")])
def test_an_engine_names_all_that_is_quantised(layers, named, llama, tmp_path):
    q.save_quantised(llama, tmp_path, q.awq(), layers)
    with start(tmp_path, quantization="fp8", **CPU) as llm:
        assert llm.quantization == named


def test_plain_tensors_under_a_quantised_config(own_llama_folder):
    edit_json(own_llama_folder / "config.json", quantization_config=q.awq()[1])
    with pytest.raises(ModelLoadError, match="none of its tensors is"):
        read_all(own_llama_folder)
    with start(own_llama_folder, model_kwargs={"quantization_config": None}) as llm:
        assert len(llm.generate([5], exactly(2)).outputs[0].token_ids) == 2


def test_a_quantised_model_that_is_already_loaded():
    stated, packed = small_model("llama"), small_model("llama")
    stated.config.quantization_config = {"quant_method": "gptq", "bits": 4}
    packed.model.layers[0].mlp.up_proj.to(q.FP8)
    for model, words in ((stated, "gptq"), (packed, "torch.float8_e4m3fn")):
        with pytest.raises(UnsupportedModelError, match=rf"quantised \({words}\) and already loaded"):
            start(model)


@slow
def test_experts_that_cannot_share_a_stack(tmp_path):
    model = small_model("mixtral")
    q.save_quantised(model, tmp_path, q.gptq(seed_of=by_layer))
    with pytest.raises(UnsupportedModelError, match="in different act-orders"):
        start(tmp_path)
    q.save_quantised(model, tmp_path, q.gptq(), r".*experts\.[0-6]\.w1\.weight")
    with pytest.raises(UnsupportedModelError, match="not all quantised alike"):
        start(tmp_path)


@slow
def test_new_values_under_an_old_compiled_model(llama, tmp_path):
    def save(seed_of, bias=0.0):
        plain = q.save_quantised(llama, tmp_path, q.gptq(seed_of=seed_of))
        q.edit_tensors(tmp_path, changing("bias", lambda _: torch.full((64,), bias)))
        return plain

    for seed_of in (q.by_input, by_layer):
        plain = save(seed_of)
        with start(tmp_path, **CPU) as llm:
            assert_follows(plain, llm, lengths=(9,), new_tokens=1)
    save(by_layer, bias=1.0)
    with pytest.raises(UnsupportedModelError, match="bias is not zero"):
        start(tmp_path, **CPU)
