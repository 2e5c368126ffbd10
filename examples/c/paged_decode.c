// One attention layer of a language model on the CPU: a prompt, then a token at a time, with RoPE and a paged cache.
//
//   cc paged_decode.c $(pkg-config --cflags --libs foveal) -lm
#include <foveal/c_api.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { kHeads = 8, kKvHeads = 2, kDim = 64, kPages = 4, kPageSize = 16, kCapacity = kPages * kPageSize };

// The caller owns all memory. On a GPU these would be device allocations, and the device {FOVEAL_CUDA, 0}.
static const foveal_device device = {FOVEAL_CPU, 0};
static float q[kCapacity * kHeads * kDim], k[kCapacity * kKvHeads * kDim], v[kCapacity * kKvHeads * kDim];
static float out[kCapacity * kHeads * kDim], expected[kCapacity * kHeads * kDim];
static float keys[kCapacity * kKvHeads * kDim], values[kCapacity * kKvHeads * kDim], rope[kCapacity * kDim];
static int32_t page_table[kPages] = {2, 0, 3, 1}, length = 0;

static void check(foveal_status_code code) {
  if (code == FOVEAL_OK) return;
  fprintf(stderr, "Foveal: %s\n", foveal_last_error());
  exit(1);
}

static foveal_tensor set(foveal_call* call, const char* name, void* data, foveal_dtype dtype, int rank,
                         const int64_t* shape) {
  foveal_tensor tensor;
  check(foveal_contiguous(data, dtype, rank, shape, device, &tensor));
  check(foveal_call_set_tensor(call, name, &tensor));
  return tensor;
}

// What stays the same from step to step is set once.
static foveal_call* new_layer(void) {
  foveal_call* call;
  check(foveal_call_create(&call));
  set(call, "cache.k", keys, FOVEAL_FLOAT32, 4, (int64_t[]){kPages, kPageSize, kKvHeads, kDim});
  set(call, "cache.v", values, FOVEAL_FLOAT32, 4, (int64_t[]){kPages, kPageSize, kKvHeads, kDim});
  set(call, "cache.lengths", &length, FOVEAL_INT32, 1, (int64_t[]){1});
  set(call, "cache.page_table", page_table, FOVEAL_INT32, 2, (int64_t[]){1, kPages});

  const foveal_tensor table = set(call, "rope.table", rope, FOVEAL_FLOAT32, 3, (int64_t[]){kCapacity, kDim / 2, 2});
  foveal_rope_frequencies* frequencies;
  check(foveal_rope_frequencies_create("llama3", &frequencies));
  check(foveal_rope_frequencies_set_real(frequencies, "theta", 500000));
  check(foveal_fill_rope_table(&table, frequencies));
  check(foveal_rope_frequencies_destroy(frequencies));
  return call;
}

// Stands for a projection of the hidden states.
static void project(foveal_call* call, const char* name, float* x, int tokens, int heads) {
  for (int i = 0; i < tokens * heads * kDim; ++i) x[i] = 2 * (float)rand() / (float)RAND_MAX - 1;
  set(call, name, x, FOVEAL_FLOAT32, 4, (int64_t[]){1, tokens, heads, kDim});
}

int main(void) {
  foveal_call* call = new_layer();
  foveal_context *fastest, *reference;
  check(foveal_context_create(&fastest));
  check(foveal_context_create(&reference));
  check(foveal_context_set_backend(reference, "reference"));

  // Prefill and decode are the same call.
  for (int tokens = 40; length < 43; tokens = 1) {
    project(call, "q", q, tokens, kHeads);
    project(call, "k", k, tokens, kKvHeads);
    project(call, "v", v, tokens, kKvHeads);
    set(call, "out", expected, FOVEAL_FLOAT32, 4, (int64_t[]){1, tokens, kHeads, kDim});
    check(foveal_cached_attention(call, reference));
    set(call, "out", out, FOVEAL_FLOAT32, 4, (int64_t[]){1, tokens, kHeads, kDim});
    check(foveal_cached_attention(call, fastest));
    length += tokens;  // a model does this once, after its last layer

    double squares = 0;
    for (int i = 0; i < tokens * kHeads * kDim; ++i) squares += pow(out[i] - expected[i], 2);
    const double error = sqrt(squares / (tokens * kHeads * kDim));
    printf("%s of %d: RMS error %.1e against float64\n", tokens > 1 ? "prefill" : "decode", tokens, error);
    if (!(error < 1e-5)) return 1;
  }

  check(foveal_context_destroy(reference));
  check(foveal_context_destroy(fastest));
  check(foveal_call_destroy(call));
  return 0;
}
