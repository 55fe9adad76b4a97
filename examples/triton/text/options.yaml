# Options of LLM. The two models here share a GPU.
max_batch_size: 64
kv_cache_config:
  free_gpu_memory_fraction: 0.3
