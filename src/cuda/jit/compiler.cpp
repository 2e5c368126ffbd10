#include "cuda/jit/compiler.h"

#include <nvrtc.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "cuda/jit/kernel_headers.h"
#include "cuda/jit/nvrtc_search.h"

namespace foveal::cuda {
namespace {

struct Nvrtc : NvrtcLibrary {
  Nvrtc() : NvrtcLibrary(find_nvrtc()) {}

  FOVEAL_IMPORT(error_string, nvrtcGetErrorString);
  FOVEAL_IMPORT(create_program, nvrtcCreateProgram);
  FOVEAL_IMPORT(destroy_program, nvrtcDestroyProgram);
  FOVEAL_IMPORT(compile_program, nvrtcCompileProgram);
  FOVEAL_IMPORT(log_size, nvrtcGetProgramLogSize);
  FOVEAL_IMPORT(get_log, nvrtcGetProgramLog);
  FOVEAL_IMPORT(cubin_size, nvrtcGetCUBINSize);
  FOVEAL_IMPORT(get_cubin, nvrtcGetCUBIN);
  FOVEAL_IMPORT(ptx_size, nvrtcGetPTXSize);
  FOVEAL_IMPORT(get_ptx, nvrtcGetPTX);
  FOVEAL_IMPORT(count_archs, nvrtcGetNumSupportedArchs);
  FOVEAL_IMPORT(get_archs, nvrtcGetSupportedArchs);

  // The GPU itself if NVRTC knows it. Otherwise the first of its generation, whose machine code runs on the later
  // ones, or else PTX of an earlier generation, which the driver compiles.
  std::string target_for(int arch) const {
    int count = 0;
    check(count_archs(&count));
    std::vector<int> known(count);
    check(get_archs(known.data()));
    const auto knows = [&](int each) { return std::ranges::count(known, each) > 0; };
    if (knows(arch)) return "sm_" + std::to_string(arch) + (arch == 90 ? "a" : "");
    int generation = arch / 10 * 10;
    if (knows(generation)) return "sm_" + std::to_string(generation);
    while (generation > 0 && !knows(generation)) generation -= 10;
    return "compute_" + std::to_string(generation);
  }

  void check(nvrtcResult status) const {
    if (status != NVRTC_SUCCESS) throw std::runtime_error(std::string("NVRTC failed: ") + error_string(status));
  }
};

const Nvrtc& nvrtc() {
  static const Nvrtc api;
  return api;
}

std::vector<std::string> options_for(int arch) {
  std::vector<std::string> options{
      "-arch=" + nvrtc().target_for(arch), "-std=c++20", "-default-device", "-Xptxas=-v",
      "--prec-div=false"};  // precise division is a subroutine call, which serialises wgmma
  // NVRTC's own cache would start the driver, keep a second copy, and leave the assembler's report out of the log.
  if (nvrtc().version >= Version{12, 9}) options.emplace_back("--no-cache");
  return options;
}

Binary run_nvrtc(const KernelSource& source, int arch) {
  const Nvrtc& api = nvrtc();
  const std::vector<std::string> options = options_for(arch);
  std::vector<const char*> paths, texts, words;
  for (const KernelHeader& header : kernel_headers()) {
    paths.push_back(header.path);
    texts.push_back(header.text);
  }
  words.reserve(options.size());
  for (const std::string& option : options) words.push_back(option.c_str());

  nvrtcProgram program = nullptr;
  api.check(api.create_program(&program, source.text.c_str(), "variant.cu", paths.size(), texts.data(), paths.data()));
  const std::unique_ptr<nvrtcProgram, decltype(api.destroy_program)> owner(&program, api.destroy_program);
  const auto fetch = [&](auto get_size, auto get) {
    std::size_t size = 0;
    api.check(get_size(program, &size));
    std::string bytes(size, '\0');
    api.check(get(program, bytes.data()));
    return bytes;
  };

  const nvrtcResult status = api.compile_program(program, words.size(), words.data());
  std::string log = fetch(api.log_size, api.get_log);
  std::erase(log, '\0');
  if (status != NVRTC_SUCCESS) {
    throw std::runtime_error(describe_compiler() + " could not compile " + source.name + " (" +
                             api.error_string(status) + "):\n" + log + "\n" + source.text);
  }
  const bool is_ptx = options.front().starts_with("-arch=compute");
  return {is_ptx ? fetch(api.ptx_size, api.get_ptx) : fetch(api.cubin_size, api.get_cubin), log};
}

Digest digest_of_headers() {
  Digest digest;
  for (const KernelHeader& header : kernel_headers()) digest.add(header.path).add(header.text);
  return digest;
}

std::string key_of(const KernelSource& source, int arch) {
  static const Digest headers = digest_of_headers();
  Digest digest = headers;
  digest.add(nvrtc().version.text()).add(source.text);
  for (const std::string& option : options_for(arch)) digest.add(option);
  return source.name + "-" + digest.hex();
}

}  // namespace

Binary compile(const KernelSource& source, int arch, const KernelCache& cache) {
  const std::string key = key_of(source, arch);
  if (std::optional<Binary> cached = cache.find(key)) return std::move(*cached);
  Binary binary = run_nvrtc(source, arch);
  cache.store(key, binary);
  return binary;
}

bool precompile(const KernelSource& source, int arch, const KernelCache& cache) {
  const std::string key = key_of(source, arch);
  if (cache.find(key)) return false;
  if (cache.store(key, run_nvrtc(source, arch))) return true;
  throw std::runtime_error("could not write to the kernel cache (" + cache.describe() + ")");
}

std::string describe_compiler() { return nvrtc().describe(); }

}  // namespace foveal::cuda
