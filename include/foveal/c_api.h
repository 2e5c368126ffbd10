// Foveal's C API (C99), which libfoveal.so exports. docs/c.md is its manual. Names follow foveal.h and tables.h.
//
// A function that returns a status code changes nothing if it refuses its arguments, and no exception leaves it.
// Any thread may call any function, and threads may share handles.
#ifndef FOVEAL_C_API_H
#define FOVEAL_C_API_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
// NOLINTBEGIN(modernize-use-using, readability-identifier-naming): this is C

typedef int32_t foveal_status_code;
enum {
  FOVEAL_OK = 0,
  FOVEAL_INVALID_ARGUMENT = 1,  // also an unknown name
  FOVEAL_TYPE_ERROR = 2,        // a tensor's dtype, or a setter of another kind than the option's
  FOVEAL_BAD_HANDLE = 3,        // null, destroyed, or of another kind
  FOVEAL_RUNTIME_ERROR = 4,     // of the driver, of NVRTC, of the kernel cache or of the allocator
  FOVEAL_OUT_OF_MEMORY = 5,     // on the host
  FOVEAL_CANCELLED = 6          // by a foveal_progress
};

// The message of this thread's last failure. It stays valid until the next.
const char* foveal_last_error(void);
const char* foveal_version(void);

// Tensors

typedef int32_t foveal_dtype;
enum {
  FOVEAL_FLOAT16 = 0,
  FOVEAL_BFLOAT16 = 1,
  FOVEAL_FLOAT32 = 2,
  FOVEAL_FLOAT64 = 3,
  FOVEAL_INT32 = 4,
  FOVEAL_BOOL = 5,
  FOVEAL_FLOAT8_E4M3 = 6,
  FOVEAL_INT8 = 7,
  FOVEAL_FLOAT4_E2M1X2 = 8,
  FOVEAL_INT64 = 9,
  FOVEAL_FLOAT8_E5M2 = 10,
  FOVEAL_UINT8 = 11
};

enum { FOVEAL_CPU = 0, FOVEAL_CUDA = 1 };
typedef struct foveal_device {
  int32_t kind, index;
} foveal_device;

// A view of the caller's memory. Strides count elements. With rank 0 and no data, a tensor is "not given".
enum { FOVEAL_MAX_RANK = 4 };
typedef struct foveal_tensor {
  void* data;
  foveal_dtype dtype;
  foveal_device device;
  int32_t rank;
  int64_t shape[FOVEAL_MAX_RANK], strides[FOVEAL_MAX_RANK];
} foveal_tensor;

// A row-major tensor with no gaps.
foveal_status_code foveal_contiguous(const void* data, foveal_dtype dtype, int32_t rank, const int64_t* shape,
                                     foveal_device device, foveal_tensor* tensor);

// A call: its tensors, options and cache, by their flat names. It keeps the views and no memory, and can be reused.

typedef struct foveal_call foveal_call;
foveal_status_code foveal_call_create(foveal_call** call);
foveal_status_code foveal_call_destroy(foveal_call* call);
foveal_status_code foveal_call_set_tensor(foveal_call* call, const char* name, const foveal_tensor* value);
foveal_status_code foveal_call_set_integer(foveal_call* call, const char* name, int64_t value);
foveal_status_code foveal_call_set_real(foveal_call* call, const char* name, double value);
foveal_status_code foveal_call_set_flag(foveal_call* call, const char* name, bool value);
foveal_status_code foveal_call_set_choice(foveal_call* call, const char* name, const char* value);
foveal_status_code foveal_call_unset(foveal_call* call, const char* name);  // back to its default

// Where a call runs. The CPU needs nothing set.

enum { FOVEAL_STATE_BYTES = 16384 };

// The bits that a GPU sets in the context's status.
enum {
  FOVEAL_BAD_LENGTH = 1,
  FOVEAL_BAD_PAGE = 2,
  FOVEAL_BAD_POSITION = 4,
  FOVEAL_BAD_BEAM = 8,
  FOVEAL_BAD_SCALE = 16,
  FOVEAL_BAD_ENTRY = 32
};

typedef struct foveal_gpu_spec {
  int32_t arch, sms, shared_bytes;
} foveal_gpu_spec;

// Returns device memory aligned to 16 bytes, or null to fail the call.
typedef void* (*foveal_allocate)(size_t bytes, void* user_data);

// Each setter fills the member of foveal::Context that has its name. Null clears a pointer, the allocator or the GPU.
typedef struct foveal_context foveal_context;
foveal_status_code foveal_context_create(foveal_context** context);
foveal_status_code foveal_context_destroy(foveal_context* context);
foveal_status_code foveal_context_set_backend(foveal_context* context, const char* backend);
foveal_status_code foveal_context_set_stream(foveal_context* context, void* stream);
foveal_status_code foveal_context_set_workspace(foveal_context* context, void* workspace, size_t size);
foveal_status_code foveal_context_set_state(foveal_context* context, void* state);
foveal_status_code foveal_context_set_status(foveal_context* context, void* status);
foveal_status_code foveal_context_set_allocate(foveal_context* context, foveal_allocate allocate, void* user_data);
foveal_status_code foveal_context_set_gpu(foveal_context* context, const foveal_gpu_spec* gpu);

// Running

foveal_status_code foveal_attention(const foveal_call* call, const foveal_context* context);
foveal_status_code foveal_cached_attention(const foveal_call* call, const foveal_context* context);

// Takes "k", "v" and the cache from `call`, which may have no other tensor.
foveal_status_code foveal_write_cache(const foveal_call* call, const foveal_tensor* slots,
                                      const foveal_context* context);

// Takes the cache from `call`, and writes the int32 [B, FOVEAL_PREFIX_LEVELS, 2] that the option "prefixes" takes.
enum { FOVEAL_PREFIX_LEVELS = 4 };
foveal_status_code foveal_find_prefixes(const foveal_call* call, const foveal_tensor* prefixes,
                                        const foveal_context* context);

enum { FOVEAL_MAX_PARTIALS = 32 };
typedef struct foveal_partial {
  foveal_tensor out, lse;
} foveal_partial;
foveal_status_code foveal_merge(const foveal_partial* parts, size_t count, const foveal_partial* result,
                                const foveal_context* context);

// Planning. These take a call with a cache or without, and read no tensor.

foveal_status_code foveal_workspace_bytes(const foveal_call* call, const foveal_context* context, size_t* bytes);
foveal_status_code foveal_workspace_bound(const foveal_call* largest, const foveal_context* context, size_t* bytes);

// The text stays valid until this thread explains another call.
foveal_status_code foveal_explain(const foveal_call* call, const foveal_context* context, const char** text);

// Returns whether to go on. `progress` and `compiled` may be null.
typedef bool (*foveal_progress)(size_t done, size_t total, void* user_data);
foveal_status_code foveal_precompile(const foveal_call* largest, const foveal_context* context,
                                     foveal_progress progress, void* user_data, size_t* compiled);

// Tables

// `scaling` is "linear", "dynamic_ntk", "llama3", "yarn" or "long_rope". The names that can be set are "theta",
// "length" and the members of that scaling's struct in tables.h.
typedef struct foveal_rope_frequencies foveal_rope_frequencies;
foveal_status_code foveal_rope_frequencies_create(const char* scaling, foveal_rope_frequencies** frequencies);
foveal_status_code foveal_rope_frequencies_destroy(foveal_rope_frequencies* frequencies);
foveal_status_code foveal_rope_frequencies_set_integer(foveal_rope_frequencies* frequencies, const char* name,
                                                       int64_t value);
foveal_status_code foveal_rope_frequencies_set_real(foveal_rope_frequencies* frequencies, const char* name,
                                                    double value);
foveal_status_code foveal_rope_frequencies_set_flag(foveal_rope_frequencies* frequencies, const char* name, bool value);
foveal_status_code foveal_rope_frequencies_set_reals(foveal_rope_frequencies* frequencies, const char* name,
                                                     const double* values, size_t count);

// INT64_MAX if the frequencies serve any length.
foveal_status_code foveal_max_rope_positions(const foveal_rope_frequencies* frequencies, int64_t* positions);
foveal_status_code foveal_fill_rope_table(const foveal_tensor* table, const foveal_rope_frequencies* frequencies);
foveal_status_code foveal_fill_alibi_slopes(const foveal_tensor* slopes, int64_t rank, int64_t ranks);
foveal_status_code foveal_fill_logn_table(const foveal_tensor* table, int64_t trained_length);

// NOLINTEND(modernize-use-using, readability-identifier-naming)
#ifdef __cplusplus
}
#endif

#endif
