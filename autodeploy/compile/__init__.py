"""From a model to a program that the runtime can call: the pipeline, its result, the cache and the backends."""
