// Every mistake of a C caller is a status code with a message, and changes nothing.
#include <foveal/c_api.h>
#include <stdio.h>
#include <string.h>

static int failures = 0;

static void expect(foveal_status_code got, foveal_status_code wanted, const char* words, int line) {
  if (got == wanted && strstr(foveal_last_error(), words)) return;
  printf("line %d: status %d, and the last error is: %s\n", line, got, foveal_last_error());
  ++failures;
}
#define REFUSED(call, code, words) expect(call, code, words, __LINE__)
#define OK(call) expect(call, FOVEAL_OK, "", __LINE__)
#define HOLDS(condition) expect(!(condition), 0, "", __LINE__)

static const foveal_device cpu = {FOVEAL_CPU, 0};
static float x[8] = {1, 2, 3, 4, 5, 6, 7, 8}, y[8];
static foveal_tensor input, out;
static foveal_call* call;
static foveal_context* context;
static foveal_rope_frequencies* yarn;

// Each function that takes a handle, with bad ones.
static void bad_handles(void* not_call, void* not_context, void* not_frequencies, const char* words) {
  const foveal_partial part = {input, input};
  size_t size;
  int64_t positions;
  const char* text;
  const double real = 1;
#define BAD(call) REFUSED(call, FOVEAL_BAD_HANDLE, words)
  BAD(foveal_call_destroy(not_call));
  BAD(foveal_call_set_tensor(not_call, "q", &input));
  BAD(foveal_call_set_integer(not_call, "chunk", 1));
  BAD(foveal_call_set_real(not_call, "scale", 1));
  BAD(foveal_call_set_flag(not_call, "batch_invariant", true));
  BAD(foveal_call_set_choice(not_call, "causal", "none"));
  BAD(foveal_call_unset(not_call, "q"));
  BAD(foveal_context_destroy(not_context));
  BAD(foveal_context_set_backend(not_context, "cpu"));
  BAD(foveal_context_set_stream(not_context, NULL));
  BAD(foveal_context_set_workspace(not_context, NULL, 0));
  BAD(foveal_context_set_state(not_context, NULL));
  BAD(foveal_context_set_status(not_context, NULL));
  BAD(foveal_context_set_allocate(not_context, NULL, NULL));
  BAD(foveal_context_set_gpu(not_context, NULL));
  BAD(foveal_merge(&part, 1, &part, not_context));
  for (int i = 0; i < 2; ++i) {
    const foveal_call* a = i ? call : not_call;
    const foveal_context* b = i ? not_context : context;
    BAD(foveal_attention(a, b));
    BAD(foveal_cached_attention(a, b));
    BAD(foveal_workspace_bytes(a, b, &size));
    BAD(foveal_workspace_bound(a, b, &size));
    BAD(foveal_explain(a, b, &text));
    BAD(foveal_precompile(a, b, NULL, NULL, NULL));
  }
  BAD(foveal_rope_frequencies_destroy(not_frequencies));
  BAD(foveal_rope_frequencies_set_integer(not_frequencies, "length", 1));
  BAD(foveal_rope_frequencies_set_real(not_frequencies, "theta", 1));
  BAD(foveal_rope_frequencies_set_flag(not_frequencies, "truncate", true));
  BAD(foveal_rope_frequencies_set_reals(not_frequencies, "long_factors", &real, 1));
  BAD(foveal_max_rope_positions(not_frequencies, &positions));
  BAD(foveal_fill_rope_table(&input, not_frequencies));
}

static void destroyed_handles(void) {
  foveal_call *old_call, *new_call;
  foveal_context* old_context;
  foveal_rope_frequencies* old_frequencies;
  OK(foveal_call_create(&old_call));
  OK(foveal_context_create(&old_context));
  OK(foveal_rope_frequencies_create("linear", &old_frequencies));
  OK(foveal_call_destroy(old_call));
  OK(foveal_context_destroy(old_context));
  OK(foveal_rope_frequencies_destroy(old_frequencies));
  OK(foveal_call_create(&new_call));  // it must not take a destroyed one's place
  bad_handles(old_call, old_context, old_frequencies, "has been destroyed");
  OK(foveal_call_destroy(new_call));
}

static void names_and_kinds(void) {
  foveal_rope_frequencies* unmade = NULL;
  REFUSED(foveal_call_set_real(call, "soft_cap", 1), FOVEAL_INVALID_ARGUMENT, "\"soft_cap\" is not an option");
  REFUSED(foveal_call_unset(call, ""), FOVEAL_INVALID_ARGUMENT, "is not an option");
  REFUSED(foveal_call_set_integer(call, "softcap", 30), FOVEAL_TYPE_ERROR, "use foveal_call_set_real");
  REFUSED(foveal_call_set_flag(call, "causal", true), FOVEAL_TYPE_ERROR, "use foveal_call_set_choice");
  REFUSED(foveal_call_set_real(call, "out_scale", 1), FOVEAL_TYPE_ERROR, "use foveal_call_set_tensor");
  REFUSED(foveal_call_set_choice(call, "causal", "yes"), FOVEAL_INVALID_ARGUMENT, "none, bottom_right, top_left");
  REFUSED(foveal_context_set_backend(context, "gpu"), FOVEAL_INVALID_ARGUMENT, "cuda-hopper");
  REFUSED(foveal_rope_frequencies_create("YARN", &unmade), FOVEAL_INVALID_ARGUMENT, "yarn");
  HOLDS(unmade == NULL);
  REFUSED(foveal_rope_frequencies_set_real(yarn, "low_freq_factor", 1), FOVEAL_INVALID_ARGUMENT, "of yarn scaling");
  REFUSED(foveal_rope_frequencies_set_integer(yarn, "factor", 4), FOVEAL_TYPE_ERROR, "set_real");
  REFUSED(foveal_rope_frequencies_set_integer(yarn, "truncate", 1), FOVEAL_TYPE_ERROR, "set_flag");
}

static void null_pointers(void) {
  const foveal_partial part = {input, input};
  foveal_tensor tensor;
#define NULLED(call) REFUSED(call, FOVEAL_INVALID_ARGUMENT, "is null")
  NULLED(foveal_call_create(NULL));
  NULLED(foveal_context_create(NULL));
  NULLED(foveal_rope_frequencies_create("yarn", NULL));
  NULLED(foveal_rope_frequencies_create(NULL, &yarn));
  NULLED(foveal_contiguous(x, FOVEAL_FLOAT32, 1, NULL, cpu, &tensor));
  NULLED(foveal_contiguous(x, FOVEAL_FLOAT32, 1, input.shape, cpu, NULL));
  NULLED(foveal_call_set_tensor(call, "q", NULL));
  NULLED(foveal_call_set_tensor(call, NULL, &input));
  NULLED(foveal_call_set_choice(call, "causal", NULL));
  NULLED(foveal_context_set_backend(context, NULL));
  NULLED(foveal_merge(NULL, 1, &part, context));
  NULLED(foveal_merge(&part, 1, NULL, context));
  NULLED(foveal_workspace_bytes(call, context, NULL));
  NULLED(foveal_workspace_bound(call, context, NULL));
  NULLED(foveal_explain(call, context, NULL));
  NULLED(foveal_rope_frequencies_set_real(yarn, NULL, 1));
  NULLED(foveal_rope_frequencies_set_reals(yarn, "long_factors", NULL, 1));
  NULLED(foveal_max_rope_positions(yarn, NULL));
  NULLED(foveal_fill_rope_table(NULL, yarn));
  NULLED(foveal_fill_alibi_slopes(NULL, 0, 1));
  NULLED(foveal_fill_logn_table(NULL, 2));
}

static void with_bad_q(foveal_tensor q, foveal_status_code code, const char* words) {
  OK(foveal_call_set_tensor(call, "q", &q));
  REFUSED(foveal_attention(call, context), code, words);
  OK(foveal_call_set_tensor(call, "q", &input));
}

static void bad_values(void) {
  const foveal_partial part = {input, input};
  foveal_tensor q = input;
  REFUSED(foveal_contiguous(x, FOVEAL_FLOAT32, 5, input.shape, cpu, &q), FOVEAL_INVALID_ARGUMENT, "5 axes");
  REFUSED(foveal_contiguous(x, FOVEAL_FLOAT32, -1, input.shape, cpu, &q), FOVEAL_INVALID_ARGUMENT, "rank is -1");
  REFUSED(foveal_merge(&part, (size_t)-1, &part, context), FOVEAL_INVALID_ARGUMENT, "from 1 to 32");
  q.dtype = 99;
  with_bad_q(q, FOVEAL_TYPE_ERROR, "q has dtype 99");
  q = input;
  q.rank = 1000;
  with_bad_q(q, FOVEAL_INVALID_ARGUMENT, "q has rank 1000");
  q = input;
  q.device.kind = 7;
  with_bad_q(q, FOVEAL_INVALID_ARGUMENT, "the kind of a device is 7");

  REFUSED(foveal_cached_attention(call, context), FOVEAL_INVALID_ARGUMENT, "cache.k is missing");
  OK(foveal_call_set_flag(call, "cache.ring", true));
  REFUSED(foveal_attention(call, context), FOVEAL_INVALID_ARGUMENT, "call foveal_cached_attention");
  OK(foveal_call_unset(call, "cache.ring"));
  OK(foveal_call_set_real(call, "softcap", -1));
  REFUSED(foveal_attention(call, context), FOVEAL_INVALID_ARGUMENT, "softcap is -1");
  OK(foveal_call_unset(call, "softcap"));
  OK(foveal_context_set_gpu(context, &(foveal_gpu_spec){90, 132, 0}));
  REFUSED(foveal_attention(call, context), FOVEAL_INVALID_ARGUMENT, "gpu is given");
  OK(foveal_context_set_gpu(context, NULL));
}

int main(void) {
  HOLDS(strcmp(foveal_last_error(), "") == 0);
  OK(foveal_contiguous(x, FOVEAL_FLOAT32, 4, (int64_t[]){1, 1, 1, 8}, cpu, &input));
  OK(foveal_contiguous(y, FOVEAL_FLOAT32, 4, input.shape, cpu, &out));
  OK(foveal_call_create(&call));
  OK(foveal_context_create(&context));
  OK(foveal_rope_frequencies_create("yarn", &yarn));
  OK(foveal_rope_frequencies_set_integer(yarn, "trained_length", 64));
  OK(foveal_call_set_tensor(call, "q", &input));
  OK(foveal_call_set_tensor(call, "k", &input));
  OK(foveal_call_set_tensor(call, "v", &input));
  OK(foveal_call_set_tensor(call, "out", &out));

  bad_handles(NULL, NULL, NULL, "is null");
  bad_handles(context, yarn, call, "is given for a");
  bad_handles(x, x, x, "was never created");
  destroyed_handles();
  names_and_kinds();
  null_pointers();
  bad_values();

  HOLDS(y[7] == 0);
  OK(foveal_attention(call, context));
  HOLDS(y[7] > 7.999 && y[7] < 8.001);
  OK(foveal_rope_frequencies_destroy(yarn));
  OK(foveal_context_destroy(context));
  OK(foveal_call_destroy(call));
  return failures != 0;
}
