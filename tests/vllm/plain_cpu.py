"""A platform plugin, for the tests: vLLM's CPU platform on the ops of build_ops.py, which FOVEAL_VLLM_OPS names."""

import os


def find():
    return "plain_cpu_platform.PlainCpu" if "FOVEAL_VLLM_OPS" in os.environ else None
