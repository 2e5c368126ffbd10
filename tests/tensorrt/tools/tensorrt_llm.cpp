// The compiler mangles these declarations as it does TensorRT-LLM's own.
#include "tensorrt_llm.h"

extern "C" {
foveal::trt::StandIn* foveal_stand_in = nullptr;
}

// NOLINTBEGIN(readability-identifier-naming): the names of TensorRT-LLM, NCCL and CUDA
struct CUstream_st;

namespace tensorrt_llm {
inline namespace _v1 {
std::shared_ptr<void*> getComm(const std::set<int>& group) { return foveal_stand_in->communicator_for(group); }
}  // namespace _v1

namespace batch_manager {
struct ContextProgress {
  void recordEvent(int layer, CUstream_st* stream);
};
void ContextProgress::recordEvent(int layer, CUstream_st* /*stream*/) { foveal_stand_in->record_event(this, layer); }
}  // namespace batch_manager
}  // namespace tensorrt_llm

constexpr int kInt8 = 0, kInvalidArgument = 4;

extern "C" {
int ncclGroupStart() { return 0; }
int ncclGroupEnd() { return foveal_stand_in->end_group(); }
int ncclSend(const void* data, std::size_t count, int type, int peer, void* communicator, CUstream_st* /*stream*/) {
  return type == kInt8 ? foveal_stand_in->send(data, count, peer, communicator) : kInvalidArgument;
}
int ncclRecv(void* data, std::size_t count, int type, int peer, void* communicator, CUstream_st* /*stream*/) {
  return type == kInt8 ? foveal_stand_in->receive(data, count, peer, communicator) : kInvalidArgument;
}
const char* ncclGetErrorString(int /*status*/) { return "the stand-in's error"; }
}
// NOLINTEND(readability-identifier-naming)
