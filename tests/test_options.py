import pytest
import torch

from autodeploy import LLM, CudaGraphConfig, KvCacheConfig, OptionError
from autodeploy.options import Options

NGRAM = {"decoding_type": "NGram"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_batchsize": 3}, "Unknown option 'max_batchsize'. Did you mean 'max_batch_size'"),
        ({"max_batch_size": 0}, "max_batch_size must be an integer from 1"),
        ({"max_num_tokens": "8"}, "max_num_tokens"),
        ({"max_seq_len": 1}, "max_seq_len"),
        ({"dtype": "int8"}, "dtype"),
        ({"dtype": torch.float64}, "dtype"),
        ({"device": "tpu"}, "device must be"),
        ({"device": "cuda:99"}, "no device cuda:99"),
        ({"backend": "tensorrt"}, "backend"),
        ({"revision": 3}, "revision must be"),
        ({"world_size": 65}, "world_size must be an integer from 0 to 64"),
        ({"world_size": 4, "tensor_parallel_size": 2}, "does not agree"),
        ({"tensor_parallel_size": 4, "moe_expert_parallel_size": 3}, "must divide the number of ranks, 4"),
        ({"distributed_backend": "nccl", "device": "cpu"}, "needs CUDA devices"),
        ({"allreduce_strategy": "SYMM_MEM", "device": "cpu"}, "needs NCCL"),
        ({"rendezvous_timeout_s": 0}, "rendezvous_timeout_s"),
        ({"guided_decoding_backend": "xgrammar"}, "llguidance"),
        ({"speculative_config": {}}, "needs a decoding_type"),
        ({"speculative_config": "NGram"}, "must be a dict or a SpeculativeConfig"),
        ({"speculative_config": {"decoding_type": "ngram"}}, "Did you mean 'NGram'"),
        ({"speculative_config": {"decoding_type": "Eagle"}}, "Choose from: DraftTarget, NGram"),
        ({"speculative_config": {"decoding_type": "DraftTarget"}}, "needs a speculative_model"),
        ({"speculative_config": NGRAM | {"speculative_model": "gpt2"}}, "uses no speculative_model"),
        ({"speculative_config": NGRAM | {"speculative_model_dir": "gpt2"}}, "Did you mean 'speculative_model'"),
        ({"speculative_config": NGRAM | {"max_draft_len": 0}}, "max_draft_len must be an integer from 1 to 32"),
        ({"speculative_config": NGRAM | {"max_concurrency": 129}}, "max_concurrency must be"),
        ({"speculative_config": NGRAM, "max_num_tokens": 1}, "a token and a draft"),
        ({"attn_backend": "flashinfer", "device": "cpu"}, "needs a CUDA device"),
        ({"compile_backend": "torch-opts"}, "Did you mean 'torch-opt'"),
        ({"compile_backend": "torch-opt", "device": "cpu"}, "needs a CUDA device"),
        ({"trust_remote_code": "no"}, "True or False"),
        ({"model_kwargs": [1]}, "model_kwargs must be a dict"),
        ({"step_timeout_s": 0}, "step_timeout_s"),
        ({"tokenizer": "gpt2", "skip_tokenizer_init": True}, "skip_tokenizer_init"),
        ({"kv_cache_config": 3}, "kv_cache_config must be a dict"),
        ({"kv_cache_config": {"max_token": 3}}, "Did you mean 'max_tokens'"),
        ({"kv_cache_config": {"max_tokens": 3}}, "at least 16"),
        ({"kv_cache_config": {"dtype": "int8"}}, "Unknown cache dtype 'int8'"),
        ({"quantization": "awq"}, "Unknown quantization 'awq'"),
        ({"kv_cache_config": {"free_gpu_memory_fraction": 0}}, "above 0"),
        ({"cuda_graph_config": {"batch_sizes": []}}, "batch_sizes must be a list"),
        ({"cuda_graph_config": {"batch_sizes": [0]}}, "batch size"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_option_is_refused_before_the_model_is_looked_for(options, message):
    with pytest.raises(OptionError, match=message):
        LLM("./no-such-folder", **options)


def test_the_cpus_defaults_need_no_compiler():
    options = Options(device="cpu", backend="pytorch")
    assert (options.dtype, options.attn_backend, options.compile_backend) == (torch.float32, "torch", "torch-simple")
    assert not options.limits(100).overlap and not options.limits(100).padded_sizes


def test_sections_are_dicts_or_objects_and_are_copied():
    cache, graphs = KvCacheConfig(tokens_per_block=4), CudaGraphConfig(batch_sizes=[8, 2, 99])
    options = Options(device="cpu", max_batch_size=16, kv_cache_config=cache, cuda_graph_config=graphs)
    assert options == Options(
        device="cpu", max_batch_size=16, kv_cache_config=vars(cache), cuda_graph_config=vars(graphs)
    )
    cache.tokens_per_block = 8
    limits = options.limits(100)
    assert (limits.page_size, limits.padded_sizes, limits.overlap) == (4, [2, 8, 16], True)
