"""What one GPU can show of sharding: two ranks that share it over gloo, and NCCL in a group of one."""

import pytest
import torch

from autodeploy import OptionError
from autodeploy import custom_ops as ops
from autodeploy import llm as llm_module
from autodeploy.compile.kernels import TritonKernels
from autodeploy.compile.model import Mesh
from autodeploy.compile.pipeline import plan_passes
from autodeploy.compile.staging import stage
from autodeploy.distributed.groups import TorchGroup, file_store
from autodeploy.distributed.rank import Rank
from autodeploy.distributed.symmetric import PIPELINED_TOKENS, SymmetricKernels
from autodeploy.frontend.export import export_source
from autodeploy.runtime.runner import Runner
from autodeploy.startup import start_engine
from autodeploy.transforms import run_passes
from autodeploy.weights.slicing import for_rank
from support.engines import assert_follows, small_model, start
from support.kernels import assert_close, randn

pytestmark = pytest.mark.gpu
SMALL = {"max_batch_size": 4, "max_num_tokens": 16}
GPU = torch.device("cuda", 0)


@pytest.mark.parametrize(("model_type", "ep"), [("gpt_oss", 2), ("deepseek_v3", 1), ("qwen3_next", 2)])
def test_two_ranks_share_the_gpu_over_gloo(model_type, ep):
    """Heads with sinks, latents and recurrent state, and experts by rank and by features, in the Triton kernels."""
    model = small_model(model_type)
    with start(model, world_size=2, moe_expert_parallel_size=ep, distributed_backend="gloo", **SMALL) as llm:
        assert (llm.options.attn_backend, llm.options.world_size) == ("triton", 2)
        assert_follows(model, llm)


def test_too_few_gpus_is_an_error():
    with pytest.raises(OptionError, match="GPUs, and torch sees"):
        start("unread", world_size=torch.cuda.device_count() + 1)


class OnlyRank(Rank):
    def smallest(self, number, awaited):
        return number

    def runner(self, program, limits, planner):
        return Runner(self.with_leaders_tokens(program), limits, planner)

    def close(self, cleanly=False):
        self._disconnect()


@pytest.mark.parametrize("strategy", ["NCCL", "SYMM_MEM"])
def test_an_engine_captures_its_collectives_in_a_group_of_one(strategy, tmp_path, monkeypatch):
    def compile_for_a_group_of_one(source, checkpoint, *unused):
        exported = export_source(source, checkpoint)
        passes = plan_passes(None, exported.max_seq_len, Mesh(2, fuses_products=strategy == "SYMM_MEM"))
        for function in passes:
            function.keywords.update({"world_size": 1} if "world_size" in function.keywords else {})
        run_passes(exported.gm, passes)
        compiled = stage(exported)
        compiled.recipes = {name: for_rank(recipe, 0) for name, recipe in compiled.recipes.items()}
        assert sum(map(len, compiled.collectives)) == 6
        return [compiled]

    rank = OnlyRank(0, 1, lambda: file_store(tmp_path), f"test-{strategy}", "127.0.0.1")
    monkeypatch.setattr(llm_module, "compile_models", compile_for_a_group_of_one)
    monkeypatch.setattr(llm_module, "start_engine", lambda *given: start_engine(*given, rank))
    model = small_model("llama")
    with start(model, allreduce_strategy=strategy, **SMALL) as llm:
        assert llm.options.uses_graphs
        assert_follows(model, llm)


def test_a_long_product_overlaps_its_sum_in_a_graph(tmp_path):
    timeouts, dtype = {"timeout_s": 60, "join_timeout_s": 60}, torch.bfloat16
    group = TorchGroup(
        file_store(tmp_path), 0, 1, name="test", backend="nccl", device=GPU, address="127.0.0.1", **timeouts
    )
    kernels = SymmetricKernels(TritonKernels(GPU), group, GPU, 512, dtype, PIPELINED_TOKENS)
    x, residual = (randn(1, PIPELINED_TOKENS, width, dtype=dtype) for width in (256, 512))
    weight, gain = randn(512, 256, dtype=dtype, scale=0.06), randn(512, dtype=dtype)
    kernels.all_reduce_rms_norm(x, residual, gain, 1e-6, False, weight)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="relaxed"):
        results = kernels.all_reduce_rms_norm(x, residual, gain, 1e-6, False, weight)
    x.normal_()
    graph.replay()
    expected = ops.add_rms_norm(x.float() @ weight.float().T, residual.float(), gain.float(), 1e-6)
    for got, want in zip(results, expected, strict=True):
        assert_close(got, want, dtype)
    group.check()
    del graph
    kernels.close()
    group.close()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("strategy", ["NCCL", "SYMM_MEM"])
def test_two_gpus(strategy):
    model = small_model("qwen3_moe")
    with start(model, world_size=2, allreduce_strategy=strategy, **SMALL) as llm:
        assert_follows(model, llm)
