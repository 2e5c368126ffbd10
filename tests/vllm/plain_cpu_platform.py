"""On x86 vLLM insists on triton-cpu, so this takes the runner that it uses on Arm. It chooses backends as usual."""

import os
from unittest import mock

import torch
from vllm.platforms.cpu import CpuPlatform


class PlainCpu(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        torch.ops.load_library(os.environ["FOVEAL_VLLM_OPS"])

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True

    @classmethod
    def check_and_update_config(cls, vllm_config):
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):
            super().check_and_update_config(vllm_config)
