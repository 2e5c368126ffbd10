// An NVRTC whose machine code is its target and the source. A compile takes long enough for other threads to meet it.
#include <nvrtc.h>

#include <algorithm>
#include <chrono>
#include <string>
#include <thread>

#include "stubs.h"

namespace {

std::string& source_of(nvrtcProgram program) { return *reinterpret_cast<std::string*>(program); }

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

StubNvrtc stub;

nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = stub.major;
  *minor = stub.minor;
  return NVRTC_SUCCESS;
}
const char* nvrtcGetErrorString(nvrtcResult) { return "some error"; }

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char*, int, const char* const*,
                               const char* const*) {
  *program = reinterpret_cast<nvrtcProgram>(new std::string(source));
  return NVRTC_SUCCESS;
}
nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  delete &source_of(*program);
  return NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetNumSupportedArchs(int* count) {
  *count = int(stub.archs.size());
  return NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetSupportedArchs(int* archs) {
  std::ranges::copy(stub.archs, archs);
  return NVRTC_SUCCESS;
}
nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int, const char* const* options) {
  source_of(program).insert(0, std::string(*options) + "\n");
  ++stub.compiles;
  std::this_thread::sleep_for(std::chrono::milliseconds(10));
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram, size_t* size) {
  *size = 0;
  return NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetProgramLog(nvrtcProgram, char*) { return NVRTC_SUCCESS; }
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) {
  *size = source_of(program).size();
  return NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* cubin) {
  source_of(program).copy(cubin, std::string::npos);
  return source_of(program).starts_with("-arch=sm") ? NVRTC_SUCCESS : NVRTC_ERROR_INVALID_PROGRAM;
}
nvrtcResult nvrtcGetPTXSize(nvrtcProgram program, size_t* size) { return nvrtcGetCUBINSize(program, size); }
nvrtcResult nvrtcGetPTX(nvrtcProgram program, char* ptx) {
  source_of(program).copy(ptx, std::string::npos);
  return NVRTC_SUCCESS;
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
