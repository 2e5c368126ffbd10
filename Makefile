# make demo     prefill and decode beside torch, then text from a small model
# make test     the C++ and Python tests, and the GPU ones where there is a GPU
# make test-slow  the cases that `make test` only samples, and the long sweeps
# make lint     clang-format, clang-tidy, ruff and mypy
# make sanitize the C++ tests under AddressSanitizer and UndefinedBehaviorSanitizer
# make races    calls from many threads under ThreadSanitizer
# make nvrtc12  each family of kernels with the oldest NVRTC that Foveal takes, which it always downloads
# make tensorrt the converters in Torch-TensorRT, and the plugins in TensorRT's lean runtime; it always downloads both
# make arm      the CPU backend's NEON kernels, cross-compiled and run under QEMU
# make vllm     the backend inside the real vLLM, on the CPU; it always downloads, into 9 GB of build-vllm
# make packages the sdist, the wheel and `pip install git+...`, each used in a new environment; it always downloads
#
# Each makes .venv when it needs it. Add PYTHON=python3 to use an existing environment and download nothing.

ifneq ($(origin PYTHON),command line)
PYTHON := $(CURDIR)/.venv/bin/python
ENVIRONMENT := .venv/installed
else
export HF_HUB_OFFLINE ?= 1
endif

JOBS ?= $(shell nproc)
CMAKE_FLAGS ?=
VLLM := 0.36.0
PYTEST_FLAGS ?= $(shell '$(PYTHON)' -c 'import xdist; print("-n $(JOBS)")' 2>/dev/null)

# The environment's own cmake comes first, and the package is imported from the source tree.
RUN = PATH="$$('$(PYTHON)' -c 'import sysconfig; print(sysconfig.get_path("scripts"))'):$$PATH" \
      PYTHONPATH='$(CURDIR)/python'$${PYTHONPATH:+:$$PYTHONPATH}
CONFIGURE = $(RUN) cmake --log-level=NOTICE -DFOVEAL_TESTS=ON $(CMAKE_FLAGS) \
            -DPython_EXECUTABLE="$$('$(PYTHON)' -c 'import sys; print(sys.executable)')"
# Idle OpenMP threads must sleep, since tests run side by side.
CTEST = $(RUN) OMP_WAIT_POLICY=passive ctest --output-on-failure --no-tests=error --parallel $(JOBS)
PYTEST = $(RUN) OMP_WAIT_POLICY=passive FOVEAL_BUILD_DIR='$(CURDIR)/build' '$(PYTHON)' -m pytest $(PYTEST_FLAGS)
CXX_FILES = $(shell find include src tensorrt python tests examples -name '*.h' -o -name '*.cuh' -o -name '*.cpp' -o -name '*.c')
# Kernels are linted as the emulator builds them: as host code, with the twins of the PTX wrappers.
TIDY_KERNEL = xargs -P $(JOBS) -I{} clang-tidy --quiet {} -- -xc++ -std=c++20 -I'$(CURDIR)/tests/emulator/twins' \
              -I'$(CURDIR)/src' -include builtins.h

.PHONY: demo test test-slow lint sanitize races nvrtc12 tensorrt arm vllm packages all configure clean
.NOTPARALLEL:
MAKEFLAGS += --no-print-directory

all: configure
	@$(RUN) cmake --build build --parallel $(JOBS)

demo: configure
	@$(RUN) cmake --build build --parallel $(JOBS) --target foveal_python
	@$(RUN) '$(PYTHON)' examples/demo.py

test: all
	@$(CTEST) --test-dir build --label-exclude slow
	@$(PYTEST) -m 'not slow'

test-slow: all
	@$(CTEST) --test-dir build --label-regex slow
	@$(PYTEST) -m slow

sanitize: $(ENVIRONMENT)
	@$(CONFIGURE) -B build-sanitize -DFOVEAL_SANITIZE=ON -DCMAKE_CXX_FLAGS_RELEASE=-O1
	@$(RUN) cmake --build build-sanitize --parallel $(JOBS)
	@$(CTEST) --test-dir build-sanitize

# ThreadSanitizer cannot see libgomp's synchronisation, so each caller gets one OpenMP thread.
races: $(ENVIRONMENT)
	@$(CONFIGURE) -B build-races -DCMAKE_CXX_FLAGS_RELEASE='-O1 -g1 -fsanitize=thread'
	@$(RUN) cmake --build build-races --parallel $(JOBS) --target foveal_startup_tests
	@OMP_NUM_THREADS=1 $(CTEST) --test-dir build-races/tests/startup --tests-regex Threads

nvrtc12: configure
	@$(RUN) cmake --build build --parallel $(JOBS) --target foveal_compile_check
	@'$(PYTHON)' -m pip install --quiet --upgrade --target build/nvrtc12 'nvidia-cuda-nvrtc-cu12==12.6.*'
	@for problem in 'paged mixed batch' 'decode, batch 1' 'float mask' '8 bits, full' 'float32 prefill' merge; do \
	    FOVEAL_NVRTC=build/nvrtc12/nvidia/cuda_nvrtc/lib/libnvrtc.so.12 \
	    build/tests/compile/foveal_compile_check "$$problem" sm_90 || exit; done

# Without its lib folder, which needs all of TensorRT, Torch-TensorRT is pure Python and takes a later torch.
tensorrt: all
	@rm -rf build/nvidia
	@'$(PYTHON)' -m pip install --quiet --no-deps --target build/nvidia 'torch-tensorrt==2.15.*' dllist psutil \
	    'tensorrt-lean-cu13==11.4.*' 'tensorrt-lean-cu13-bindings==11.4.*' 'tensorrt-lean-cu13-libs==11.4.*' \
	    onnx protobuf ml_dtypes
	@rm -r build/nvidia/torch_tensorrt/lib
	@export PYTHONPATH='$(CURDIR)/build/nvidia'; $(PYTEST) tests/tensorrt

arm: $(ENVIRONMENT)
	@$(CONFIGURE) -S tests/arm -B build-arm -DFOVEAL_TESTS=OFF
	@$(RUN) cmake --build build-arm --parallel $(JOBS)
	@$(CTEST) --test-dir build-arm

vllm: configure build-vllm/ops.so
	@$(RUN) cmake --build build --parallel $(JOBS) --target foveal_python foveal_emulator
	@$(RUN) HF_HUB_OFFLINE=0 PYTHONDONTWRITEBYTECODE= FOVEAL_VLLM_OPS='$(CURDIR)/build-vllm/ops.so' \
	    FOVEAL_BUILD_DIR='$(CURDIR)/build' build-vllm/bin/python -m pytest tests/vllm

# vLLM pins its own torch. unearth fetches an sdist without running its setup.py, as pip would.
build-vllm/ops.so: tests/vllm/build_ops.py | $(ENVIRONMENT)
	'$(PYTHON)' -m venv build-vllm
	build-vllm/bin/pip install --quiet uv unearth
	build-vllm/bin/uv pip install --quiet --python build-vllm/bin/python vllm==$(VLLM) pytest
	build-vllm/bin/unearth --no-binary --download build-vllm vllm==$(VLLM) >/dev/null
	build-vllm/bin/python $< build-vllm/vllm-$(VLLM).tar.gz $@

packages: $(ENVIRONMENT)
	@HF_HUB_OFFLINE=0 '$(PYTHON)' tests/install/check.py

lint: configure
	@$(RUN) ruff format --check
	@$(RUN) ruff check
	@$(RUN) '$(PYTHON)' -m mypy
	@clang-format --dry-run --Werror $(CXX_FILES)
	@$(RUN) cmake --build build --parallel $(JOBS) --target foveal_compile_check
	@build/tests/compile/foveal_compile_check --write build/lint
	@ls build/lint/*.cpp | $(TIDY_KERNEL)
	@find tests/emulator/kernels -name '*.cuh' ! -name common.cuh \
	    | $(TIDY_KERNEL) -include '$(CURDIR)/tests/emulator/kernels/common.cuh'
	@run-clang-tidy -quiet -j $(JOBS) -p build -extra-arg=-Wno-unknown-warning-option \
	    '$(CURDIR)/(src|tensorrt|python|tests|examples)/'

configure: $(ENVIRONMENT)
	@$(CONFIGURE) -B build -DFOVEAL_PYTHON=ON

# pip brings the dependencies and the `foveal` command. The extension comes from the build above, so it is built once.
# NVIDIA's packages come after torch, which pins their versions.
.venv/installed: pyproject.toml
	@echo '[1/3] Making .venv'
	@python3 -m venv .venv
	@.venv/bin/pip install --quiet --upgrade pip
	@echo '[2/3] Installing torch and the other Python packages: about 6 GB, and some minutes'
	@.venv/bin/pip install --quiet --config-settings wheel.cmake=false --editable '.[test,lint]'
	@.venv/bin/pip install --quiet --editable benchmarks
	@echo "[3/3] Installing CMake and NVIDIA's compiler"
	@.venv/bin/pip install --quiet cmake nanobind nvidia-cuda-runtime nvidia-cuda-nvrtc nvidia-cuda-nvdisasm nvidia-cuda-crt
	@touch $@

clean:
	rm -rf build build-sanitize build-races build-arm build-vllm python/foveal/*.so
