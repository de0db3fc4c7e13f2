"""Load checkpoints with vLLM's, SGLang's and transformers' own code on a CPU, and compare them with their sources.

`client` starts `server` under the Python that has the engines. That process imports nothing of quantkit's. It runs an
engine's model class, weight loader and post-processing, but none of its GPU kernels.
"""
